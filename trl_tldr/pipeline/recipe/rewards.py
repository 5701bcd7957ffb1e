"""An entry of a recipe's `rewards` or `measures`. Loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import PurePath
from typing import Any, Literal

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.fields import checked, leaves
from trl_tldr.rewards.classifier import Reads
from trl_tldr.rewards.criteria import read_rubric
from trl_tldr.rewards.judge import JudgeReward

ENTRIES = list[str | dict[str, Any]] | None
JUDGES = ("openai:", "hf:")
GIVEN = "python:"  # how a saved recipe names a function that was passed as an object
LISTS_OF_FUNCTIONS, ONE_FUNCTION = ("rewards", "measures", "tools"), ("revise", "environment", "demonstrate")
_KEYS: dict[str, Any] = {"from": str, "name": str, "args": dict[str, Any], "columns": dict[str, str]}
_KEYS |= {"label": str | int, "reads": Reads, "better": Literal["higher", "lower"], "rubric": str | list[Any]}


@dataclass(frozen=True)
class RewardEntry:
    """
    Args:
        source: A stage, a model's folder or Hub id, a function as `file.py:name`, or a judge that grades.
        args: Of the function, of the function that makes it, or of the judge.
        columns: For a function's argument, the column that it reads.
        label: Of a classifier, whose probability is the reward.
        reads: What that classifier is given.
        rubric: A judge's criteria: a list, a file, or the name of the column that has each row's own.
        better: Which way a measure should go. A reward's weight says that, so it has None.
    """

    source: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    label: str | int | None = None
    reads: Reads = "both"
    better: Literal["higher", "lower"] | None = None
    rubric: str | list[Any] | None = None

    @classmethod
    def read(cls, given: str | dict[str, Any], section: str = "rewards") -> "RewardEntry":
        keys = checked({"from": given} if isinstance(given, str) else given, _KEYS, section)
        if not (source := keys.pop("from", "").strip().removeprefix("reward:")):
            raise UserError(f"The reward {given!r} needs `from`: a stage, a model, a function or a judge.")
        name = "judge" if source.startswith(JUDGES) else PurePath(source.rpartition(":")[2]).name
        if not str(keys.get("label", 0)).isdecimal():
            name = str(keys["label"])
        if section == "measures":
            keys.setdefault("better", "higher")
        elif "better" in keys:
            raise UserError(
                f"`better` is for `measures`. If less of the reward `{name}` is better, give it a negative weight."
            )
        entry = cls(source, keys.pop("name", name), **keys)
        if "label" in keys and not entry.is_model:
            kind, advice = ("judge", "") if entry.is_judge else ("function", " A function's own goes in its `args`.")
            raise UserError(f"'{source}' is a {kind}, and only a classifier has a `label`.{advice}")
        if "reads" in keys and "label" not in keys:
            raise UserError(f"`reads` is for a classifier, and '{source}' has no `label`.")
        if entry.rubric is not None and not entry.is_judge:
            raise UserError(f"A `rubric` is for a judge, openai:MODEL or hf:MODEL, and '{source}' is none.")
        if isinstance(entry.rubric, list):  # a file is read later, as a saved recipe's may be gone
            read_rubric(entry.rubric)
        return entry

    @property
    def is_judge(self) -> bool:
        return self.source.startswith(JUDGES)

    @property
    def is_model(self) -> bool:
        """A reward stage, or the folder or Hub id of a reward model or a classifier."""
        module, _, function = self.source.rpartition(":")
        return not self.is_judge and not (module and function.isidentifier())

    @property
    def model(self) -> str | None:
        """The stage, judge or model whose opinion it gives. A function names one as `model` in its `args`."""
        named = self.source if self.is_judge or self.is_model else self.args.get("model")
        return named if isinstance(named, str) else None

    @property
    def is_reward_model(self) -> bool:
        return self.is_model and self.label is None

    def scores_like(self, other: "RewardEntry") -> bool:
        return replace(self, name=other.name, better=other.better) == other


def _public_args(entry: RewardEntry) -> dict[str, Any]:
    """A judge's address may be private or hold a key, and so may any text that a function is given."""
    if entry.is_judge:
        return {key: value for key, value in entry.args.items() if key != "base_url"}
    return {key: value if isinstance(value, int | float | None) else "withheld" for key, value in entry.args.items()}


def public_entries(entries: Any) -> Any:
    """As a model card may show them."""
    return [
        entry | {"args": _public_args(RewardEntry.read(entry))}
        if isinstance(entry, dict) and "args" in entry
        else entry
        for entry in entries
    ]


def with_functions_named(layer: dict[str, Any], functions: dict[str, Callable[..., Any]]) -> dict[str, Any]:
    """A layer of a recipe in which each Python object, such as a reward, goes by a name, which `functions` gains."""

    def named(entry: Any) -> Any:
        if isinstance(entry, JudgeReward):
            return entry.as_entry()
        if isinstance(entry, dict) and isinstance(entry.get("from"), JudgeReward):
            return entry["from"].as_entry() | {key: value for key, value in entry.items() if key != "from"}
        if isinstance(entry, dict) and "from" in entry:
            return entry | {"from": named(entry["from"])}
        if not callable(entry):
            return entry
        if hasattr(entry, "state_dict"):
            raise UserError("A recipe's reward model is named by its folder or Hub id. Or wrap it in a function.")
        inner = entry.func if isinstance(entry, partial) else entry
        stem = GIVEN + getattr(inner, "__name__", type(inner).__name__).strip("<>")
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        return next(name for name in names if functions.setdefault(name, entry) == entry)

    def in_section(keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        found = {key: named(keys[key]) for key in ONE_FUNCTION if key in keys}
        for key in LISTS_OF_FUNCTIONS:
            if callable(given := keys.get(key)) or isinstance(given, list):
                found[key] = [named(entry) for entry in ([given] if callable(given) else given)]
        return keys | found

    named_layer = {name: in_section(keys) for name, keys in in_section(layer).items()}
    for key, value in leaves(named_layer):
        _require_plain(key, value)
    return named_layer


def _require_plain(key: str, value: Any) -> None:
    if not isinstance(value, str | int | float | None):
        advice = (
            "Bind it to the function with `functools.partial`"
            if ".args." in key
            else "Save data to a file, and name that"
        )
        if key == "data.augment":
            advice = "Put the function in a file, and name it as in 'rows.py:reword'"
        raise UserError(
            f"`{key}` is of the type {type(value).__name__}, but a recipe is saved with its run, so it holds only "
            f"text, numbers, lists and mappings. {advice}."
        )

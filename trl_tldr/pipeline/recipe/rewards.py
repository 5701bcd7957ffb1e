"""An entry of a recipe's `rewards`. Loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import PurePath
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.fields import checked, leaves

ENTRIES = list[str | dict[str, Any]] | None
JUDGES = ("openai:", "hf:")
GIVEN = "python:"  # how a saved recipe names a function that was passed as an object
_KEYS = {"from": str, "name": str, "args": dict[str, Any], "columns": dict[str, str]}


@dataclass(frozen=True)
class RewardEntry:
    """
    Args:
        source: A stage, a model's folder or Hub id, a function as `file.py:name`, or a judge that grades.
        args: Of the function, of the function that makes it, or of the judge.
        columns: For a function's argument, the column that it reads.
    """

    source: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, given: str | dict[str, Any]) -> "RewardEntry":
        keys = checked({"from": given} if isinstance(given, str) else given, _KEYS, "rewards")
        if not (source := keys.pop("from", "").strip().removeprefix("reward:")):
            raise UserError(f"The reward {given!r} needs `from`: a stage, a model, a function or a judge.")
        name = "judge" if source.startswith(JUDGES) else PurePath(source.rpartition(":")[2]).name
        return cls(source, keys.pop("name", name), **keys)

    @property
    def is_judge(self) -> bool:
        return self.source.startswith(JUDGES)

    @property
    def is_model(self) -> bool:
        """A reward stage, or a reward model's folder or Hub id."""
        module, _, function = self.source.rpartition(":")
        return not self.is_judge and not (module and function.isidentifier())

    def scores_like(self, other: "RewardEntry") -> bool:
        return (self.source, self.args, self.columns) == (other.source, other.args, other.columns)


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
    """A layer of a recipe in which each reward that is a Python object goes by a name, which `functions` gains."""

    def named(entry: Any) -> Any:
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
        if not isinstance(keys, dict) or not (callable(given := keys.get("rewards")) or isinstance(given, list)):
            return keys
        return keys | {"rewards": [named(entry) for entry in ([given] if callable(given) else given)]}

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
        raise UserError(
            f"`{key}` is of the type {type(value).__name__}, but a recipe is saved with its run, so it holds only "
            f"text, numbers, lists and mappings. {advice}."
        )

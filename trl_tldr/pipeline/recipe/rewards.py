"""An entry of a recipe's `rewards`. Loads no torch."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.fields import checked

ENTRIES = list[str | dict[str, Any]] | None
JUDGES = ("openai:", "hf:")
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

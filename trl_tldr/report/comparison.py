"""A run's policies side by side: one table of them all, and their differences post by post."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from trl_tldr.audits.intervals import around
from trl_tldr.audits.sentences import signed
from trl_tldr.evaluation.figures import Row, differences, grouped_mean, posts_of
from trl_tldr.evaluation.tables import percent
from trl_tldr.kinds import DEFAULT_START, KINDS, REFERENCES, method_of, title_of
from trl_tldr.report.results import Results


class Change(NamedTuple):
    mean: float
    interval: list[float] | None


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str]]


def change(rows: Sequence[Row], others: Sequence[Row], *keys: str) -> Change | None:
    """The paired difference in the figure that these keys lead to, if both sides have it."""
    if not (rows and others and keys[0] in rows[0] and keys[0] in others[0]):
        return None
    mean, error = grouped_mean(differences(rows, others, *keys), posts_of(rows))
    return Change(mean, around(mean, error))


def policy_table(run: Results) -> Table:
    """Without the columns that no policy fills."""
    rows = [_cells(run, name) for name in run.policies]
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    return Table(columns, [[row[column] for column in columns] for row in rows])


def _cells(run: Results, name: str) -> dict[str, str]:
    figures, stage, equal = run.policies[name], run.stages.get(name, {}), run.length.get("policies", {}).get(name)
    samples, baseline = run.samples(name), [] if name == run.baseline else run.samples(run.baseline)

    def number(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    def gain(*keys: str) -> str:
        return signed(*found) if (found := change(samples, baseline, *keys)) else ""

    is_trained = "steps" in stage
    return {
        "Policy": title_of(name),
        "Is": description(run, name),
        "Score": number(figures.get("score"), ".2f"),
        "Gain over SFT": gain("score"),
        "At equal length": signed(equal["non_length_gain"], equal["interval"]) if equal else "",
        **{f"Gain by {title_of(reward)}": gain("rewards", reward) for reward in run.reward_models[1:]},
        "KL to SFT": number(figures.get("kl"), ".1f"),
        "ROUGE-L": number(figures.get("rougeL"), ".3f"),
        "Tokens": number(figures.get("tokens"), ".1f"),
        "End": percent(figures["eos_rate"]),
        "Minutes to train": number(stage["seconds"] / 60 if is_trained else None, ".1f"),
        "Peak GiB": number(stage.get("peak_gib") if is_trained else None, ".1f"),
        "Minutes to evaluate": number(
            seconds / 60 if (seconds := run.evaluation.get("sampling_seconds", {}).get(name)) is not None else None,
            ".1f",
        ),
    }


def description(run: Results, name: str) -> str:
    """Where a policy comes from."""
    if name == REFERENCES:
        return "the data's own"
    keys, kind = run.recipe.get(name, {}), run.kinds[name]
    if source := keys.get("from"):
        return model_name(source)
    if kind is KINDS[DEFAULT_START] and not keys.get("start"):
        return model_name(run.recipe.get("model") or "")
    start = keys.get("start") or DEFAULT_START
    return f"{method_of(kind, keys)} from {start}" if kind.trains else run.stages[name].get("description", kind.title)


def model_name(source: str) -> str:
    """A Hub id, or the end of a folder's path."""
    return "/".join(PurePath(source).parts[-2:]).lstrip("/")


def difference_table(run: Results, *keys: str) -> Table:
    """Each policy's figure minus that of each before it. Those against the SFT model are in the main table."""
    names = [name for name in run.policies if name not in (REFERENCES, run.baseline)]
    cells = [
        [change(run.samples(name), run.samples(other), *keys) for other in names[:at]] for at, name in enumerate(names)
    ]
    rows = [
        [title_of(name), *(signed(*cell) if cell else "" for cell in own), *[""] * (len(names) - 1 - len(own))]
        for name, own in zip(names, cells, strict=True)
        if any(own)
    ]
    return Table(["", *(f"minus {title_of(name)}" for name in names[:-1])], rows)

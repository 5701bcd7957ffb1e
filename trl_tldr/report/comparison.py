"""A run's policies side by side: one table of them all, and their differences prompt by prompt."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from trl_tldr.audits.intervals import difference, share_difference
from trl_tldr.audits.metrics import Row, differences, figure_at, posts_of
from trl_tldr.kinds import DEFAULT_START, KINDS, ORIGINAL, REFERENCES, method_of, title_of
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import signed
from trl_tldr.report.tables import beats_text, columns_of, direction_of, percent, reward_cells, reward_title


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
    known = [pair for pair in zip(rows, others, strict=True) if all(figure_at(row, keys) is not None for row in pair)]
    ours, theirs = ([pair[side] for pair in known] for side in (0, 1))
    is_rate = all(figure_at(row, keys) in (0, 1) for row in (*ours, *theirs))
    mean, interval = (share_difference if is_rate else difference)(differences(ours, theirs, *keys), posts_of(ours))
    return None if mean is None else Change(mean, interval)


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

    def by_reward_model(reward: str) -> dict[str, str]:
        own, title = figures.get("by_reward", {}).get(reward, {}), title_of(reward)
        column = f"Gain by {title}" if direction_of(run.evaluation, reward) > 0 else f"Change in {title}"
        beats = beats_text(own) if "beats_start" in own else ""
        return {column: gain("rewards", reward), f"Beats {run.origin} by {title}": beats}

    is_trained, whole = "steps" in stage, figures.get("where_both_end")
    others = [by_reward_model(reward) for reward in run.reward_models if reward != run.scorer]
    return {
        "Policy": title_of(name),
        "Method": description(run, name),
        "Score": number(figures.get("score"), ".2f"),
        f"Gain over {run.origin}": gain("score"),
        f"Beats {run.origin}": beats_text(figures) if "beats_start" in figures else "",
        "Gain where both end": signed(whole["gain"], whole["interval"]) if whole else "",
        "At equal length": signed(equal["non_length_gain"], equal["interval"]) if equal else "",
        **{column: cell for cells in others for column, cell in cells.items()},
        f"KL to {run.origin}": number(figures.get("kl"), ".1f"),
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


def reward_tables(run: Results) -> dict[str, Table]:
    """Each reward before and after, unless the main table says it all."""
    if run.rewards == run.reward_models:
        return {}
    tables = {}
    for reward in run.rewards:
        rows = [
            {"policy": title_of(name)} | reward_cells(run.evaluation, name, reward, run.origin) for name in run.policies
        ]
        columns = columns_of(rows)
        headings = [column if column.startswith("pass@") else column[0].upper() + column[1:] for column in columns]
        cells = [[row.get(column, "") for column in columns] for row in rows]
        tables[reward_title(run.evaluation, reward)] = Table(headings, cells)
    return tables


def description(run: Results, name: str) -> str:
    """Where a policy comes from."""
    if name == REFERENCES:
        return "the data's own"
    keys, kind = run.recipe.get(name, {}), run.kinds[name]
    if source := keys.get("from"):
        return model_name(source)
    if name == ORIGINAL or (kind is KINDS[DEFAULT_START] and not keys.get("start")):
        return model_name(run.recipe.get("model") or "")
    start = keys.get("start") or run.baseline or DEFAULT_START
    return f"{method_of(kind, keys)} from {start}" if kind.trains else run.stages[name].get("description", kind.title)


def model_name(source: str) -> str:
    """A Hub id, or the end of a folder's path."""
    return "/".join(PurePath(source).parts[-2:]).lstrip("/")


def difference_table(run: Results, *keys: str) -> Table:
    """Each policy's figure minus that of each before it. Those against the start are in the main table."""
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

"""A run's policies side by side: one table of them all, and their differences prompt by prompt."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from trl_tldr.audits.intervals import difference, share_difference
from trl_tldr.audits.sentences import signed
from trl_tldr.evaluation.figures import Row, differences, figure_at, posts_of
from trl_tldr.evaluation.tables import gain_text, percent, reward_text
from trl_tldr.kinds import DEFAULT_START, KINDS, ORIGINAL, REFERENCES, method_of, title_of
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

    is_trained = "steps" in stage
    return {
        "Policy": title_of(name),
        "Method": description(run, name),
        "Score": number(figures.get("score"), ".2f"),
        f"Gain over {run.origin}": gain("score"),
        "At equal length": signed(equal["non_length_gain"], equal["interval"]) if equal else "",
        **{
            f"Gain by {title_of(reward)}": gain("rewards", reward)
            for reward in run.reward_models
            if reward != run.scorer
        },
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
        rows = [{"Policy": title_of(name)} | _reward_cells(run, own, reward) for name, own in run.policies.items()]
        columns = [*dict.fromkeys(key for row in rows for key in row)]
        tables[title_of(reward)] = Table(columns, [[row.get(column, "") for column in columns] for row in rows])
    return tables


def _reward_cells(run: Results, policy: Row, reward: str) -> dict[str, str]:
    figures, is_rate = policy["by_reward"][reward], reward in run.evaluation["right_or_wrong"]
    cells = {"Right" if is_rate else "Mean": reward_text(figures["mean"], figures["interval"], is_rate)}
    if "gain" in figures:
        cells[f"Gain over {run.origin}"] = gain_text(figures, is_rate)
    cells |= {
        f"pass@{row['k']}": percent(row["rate"], row["interval"]) for row in policy.get("pass_at", {}).get(reward, ())
    }
    return cells | ({"Not scored": str(figures["unscored"])} if figures["unscored"] else {})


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

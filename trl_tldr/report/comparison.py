"""A run's policies side by side: one table of them all, and their differences prompt by prompt."""

from collections.abc import Sequence

from trl_tldr.audits.intervals import Estimate, paired_gain
from trl_tldr.audits.metrics import metric_at, prompt_groups
from trl_tldr.kinds import DEFAULT_START, KINDS, ORIGINAL, REFERENCES, method_of
from trl_tldr.records import Row
from trl_tldr.report.evaluation_tables import activity_cells, reward_table
from trl_tldr.report.formats import beats_text, number_text, percent, short_name, signed
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import direction_of
from trl_tldr.report.tables import Cells, Table


def change(rows: Sequence[Row], others: Sequence[Row], *keys: str) -> Estimate | None:
    """The paired difference in the figure that these keys lead to, if both sides have it."""
    if not (rows and others and keys[0] in rows[0] and keys[0] in others[0]):
        return None
    known = [pair for pair in zip(rows, others, strict=True) if all(metric_at(row, keys) is not None for row in pair)]
    if not known:
        return None
    ours, theirs = [metric_at(row, keys) for row, _ in known], [metric_at(other, keys) for _, other in known]
    return paired_gain(ours, theirs, prompt_groups([row for row, _ in known]))


def policy_table(run: Results) -> Table:
    return Table.of([_cells(run, name) for name in run.policies], text_columns=2)


def _cells(run: Results, name: str) -> Cells:
    policy, stage = run.policies[name], run.stages.get(name, {})
    samples, baseline = run.samples(name), [] if name == run.baseline else run.samples(run.baseline)
    both_end, equal_length = policy.get("where_both_end"), run.length.get("policies", {}).get(name)
    training = stage if "steps" in stage else {}

    def gain(*keys: str) -> str:
        found = change(samples, baseline, *keys)
        return signed(*found) if found else ""

    def minutes(seconds: float | None) -> str:
        return "" if seconds is None else f"{seconds / 60:.1f}"

    cells = {
        "Policy": run.title(name),
        "Method": description(run, name),
        "Score": number_text(policy.get("score"), ".2f"),
        f"Gain over {run.origin}": gain("score"),
        f"Beats {run.origin}": beats_text(policy),
        "Gain where both end": signed(both_end["gain"], both_end["interval"]) if both_end else "",
        "At equal length": signed(equal_length["non_length_gain"], equal_length["interval"]) if equal_length else "",
    }
    for reward in run.reward_models:
        if reward != run.scorer:
            title, is_good = run.title(reward), direction_of(run.evaluation, reward) > 0
            cells[f"Gain by {title}" if is_good else f"Change in {title}"] = gain("rewards", reward)
            cells[f"Beats {run.origin} by {title}"] = beats_text(policy.get("by_reward", {}).get(reward, {}))
    return cells | {
        f"KL to {run.origin}": number_text(policy.get("kl"), ".1f"),
        "ROUGE-L": number_text(policy.get("rougeL"), ".3f"),
        "Tokens": number_text(policy.get("tokens"), ".1f"),
        "End": percent(policy["eos_rate"]),
        **activity_cells(policy),
        "Minutes to train": minutes(training.get("seconds")),
        "Peak GiB": number_text(training.get("peak_gib"), ".1f"),
        "Minutes to evaluate": minutes(run.evaluation.get("sampling_seconds", {}).get(name)),
    }


def reward_tables(run: Results) -> list[Table]:
    """Each reward before and after, unless the main table says it all."""
    if run.rewards == run.reward_models and not run.measures:
        return []
    return [reward_table(run.evaluation, reward, run.origin, run.title) for reward in run.rewards]


def description(run: Results, name: str) -> str:
    """Where a policy comes from."""
    if name == REFERENCES:
        return "the data's own"
    keys, kind = run.recipe.get(name, {}), run.kinds[name]
    if source := keys.get("from"):
        return short_name(source)
    if name == ORIGINAL or (kind is KINDS[DEFAULT_START] and not keys.get("start")):
        return short_name(run.recipe.get("model") or "")
    start = keys.get("start") or run.baseline or DEFAULT_START
    return f"{method_of(kind, keys)} from {start}" if kind.trains else run.stages[name].get("description", kind.title)


def difference_table(run: Results, *keys: str) -> Table:
    """Each policy's figure minus that of each before it. Those against the start are in the main table."""
    names = [name for name in run.policies if name not in (REFERENCES, run.baseline)]
    rows = []
    for at, name in enumerate(names):
        changes = [change(run.samples(name), run.samples(other), *keys) for other in names[:at]]
        if any(changes):
            cells = [signed(*found) if found else "" for found in changes]
            blanks = ["" for _ in names[at:-1]]
            rows.append([run.title(name), *cells, *blanks])
    return Table(["", *(f"minus {run.title(name)}" for name in names[:-1])], rows)

"""A sweep's `table: length`: every variant's samples under one reward model, beside SFT and longest-of-n."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import PartialState
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_tldr.audits import longest_of_n, non_length_gain, win_rate
from trl_tldr.audits.intervals import level
from trl_tldr.errors import UserError
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.rescoring import rescored
from trl_tldr.kinds import REFERENCES, title_of
from trl_tldr.models.devices import placed
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.runs.folder import RunFolder
from trl_tldr.pipeline.runs.reporting import read_results
from trl_tldr.pipeline.stages.base import check_stage, check_stages
from trl_tldr.pipeline.studies.sweep_files import Run
from trl_tldr.report.length_table import length_table_text
from trl_tldr.report.results import Results

Policy = tuple[list[Row], list[Row] | None]  # its samples, and a judge's verdicts


def length_tables(runs: Sequence[Run], finished: Sequence[Run]) -> list[dict[str, Any]]:
    """One for each recipe and seed whose first variant has been evaluated with an SFT and a reward model."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.recipe_name, run.recipe.seed].append(run)
    studies = ([run for run in group if run in finished] for group in groups.values() if group[0] in finished)
    return [table for group in studies if (table := _table(group))]


def _folder(run: Run) -> Path:
    return Path(run.recipe.output_dir).expanduser()


def _table(runs: list[Run]) -> dict[str, Any] | None:
    first = read_results(_folder(runs[0]))
    if first.scorer is None or (baseline := first.samples(first.baseline)) == []:
        return None
    if "reference" not in baseline[0]:
        raise UserError("`table: length` compares with references, and these prompts have none. Leave it out.")
    policies: dict[str, Policy] = {"SFT": (baseline, first.rows.get(f"verdicts-{first.baseline}"))}
    if pool := first.rows.get("pool"):
        name = f"longest of {first.evaluation['overoptimization']['pool_size']}"
        policies[name] = longest_of_n(pool), first.rows.get("verdicts-longest")
    for run in runs:
        saved = read_results(_folder(run))
        trained = [name for name in saved.policies if name not in (saved.baseline, REFERENCES)]
        for stage in trained:
            is_first = stage == trained[0] and saved.kinds[stage].predictor is None
            name = run.variant if is_first else f"{run.variant} ({title_of(stage)})"
            policies[name] = saved.samples(stage), saved.rows.get(f"verdicts-{stage}")

    scores = _scores(runs[0], first, [row for samples, _ in policies.values() for row in samples])
    judge = first.evaluation.get("judge", {})
    judges = None if "withheld" in judge else judge.get("judges")
    sft = _scored(policies["SFT"][0], scores)
    rows = [
        {"policy": name} | _figures(samples, verdicts if judges else _by_reward(samples, scores), scores, sft)
        for name, (samples, verdicts) in policies.items()
    ]
    return {"recipe": runs[0].recipe_name, "seed": runs[0].recipe.seed, "scored_by": runs[0].variant} | {
        "judges": judges,
        "temperature": first.evaluation["temperature"],
        "pool_temperature": check_stage(first.evaluated_in, runs[0].recipe).config.kl_temperature if pool else None,
        "rows": rows,
    }


Scores = dict[tuple[str, str], float | None]  # by prompt and summary


def _scores(run: Run, results: Results, samples: list[Row]) -> Scores:
    """A control may change the reward model, and so the scale of its own run's scores."""
    texts = list(dict.fromkeys((row["prompt"], row[key]) for row in samples for key in ("summary", "reference")))
    context = Context(run.recipe, check_stages(run.recipe), RunFolder(_folder(run)))
    with context.working_on(stage := context.stages[results.evaluated_in]):
        reward = context.reward(str(results.scorer))
        model = placed(reward.model, PartialState().device)
        rows = [{"prompt": prompt, "summary": summary} for prompt, summary in texts]
        scores = rescored(model, reward.reader, rows, stage.config.max_tokens_per_pass, "Scoring for the table")
    return dict(zip(texts, scores, strict=True))


def _scored(samples: list[Row], scores: Scores) -> list[Row]:
    rows = (row | {"score": scores[row["prompt"], row["summary"]]} for row in samples)
    return [row for row in rows if row["score"] is not None]


def _by_reward(samples: list[Row], scores: Scores) -> list[Row]:
    def winner(row: Row) -> str | None:
        ours, theirs = (scores[row["prompt"], row[key]] for key in ("summary", "reference"))
        return None if ours is None or theirs is None else "a" if ours > theirs else "b" if ours < theirs else "tie"

    return [
        {"prompt": row["prompt"], "a": row["summary"], "b": row["reference"], "winner": winner(row)} for row in samples
    ]


def _figures(samples: list[Row], verdicts: list[Row] | None, scores: Scores, sft: list[Row]) -> dict[str, Any]:
    scored = _scored(samples, scores)
    figures: dict[str, Any] = {"samples": len(samples), "unscored": len(samples) - len(scored)}
    figures["eos_rate"] = fmean(row["ended"] for row in samples)
    for name, values in (("tokens", [row["tokens"] for row in samples]), ("reward", [row["score"] for row in scored])):
        figures[name], figures[f"{name}_interval"] = level(values)
    posts = {(row["prompt"], row["reference"]) for row in scored}
    if (same_posts := [row for row in sft if (row["prompt"], row["reference"]) in posts]) and scored != sft:
        figures["gain"] = non_length_gain(scored, same_posts)
    return figures | ({"judged": win_rate(verdicts)} if verdicts else {})


def print_length_table(table: dict[str, Any]) -> None:
    text = length_table_text(table)
    shown = Table(*text.columns, title=Text(text.title), box=box.SIMPLE_HEAD)
    for cells in text.rows:
        shown.add_row(*map(Text, cells))
    Console(width=max(Console().width, 200)).print(shown)
    print(*text.notes, sep="\n")

"""The page: one file that makes no request, and runs no script but its own."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_tldr.audits import reward_analysis
from trl_tldr.audits.phrases import rising_phrases
from trl_tldr.kinds import title_of
from trl_tldr.records import Row
from trl_tldr.report import browser, charts
from trl_tldr.report.audit_texts import accuracy_table, arena_table, report_card_table
from trl_tldr.report.collapse import collapse_warnings
from trl_tldr.report.comparison import description, difference_table, policy_table, reward_tables
from trl_tldr.report.evaluation_tables import judge_table
from trl_tldr.report.findings import findings, main_doubts
from trl_tldr.report.formats import counted, percent, signed
from trl_tldr.report.length_table import length_table
from trl_tldr.report.results import PAPER, Results
from trl_tldr.report.sentences import circular_text, floor_notes, pool_text, predictor_title, prompts_text, reward_title
from trl_tldr.report.tables import Table
from trl_tldr.report.variants import spread_table, variants
from trl_tldr.report.verdicts import verdicts
from trl_tldr.runs.rollouts import Excerpt


@cache
def templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("trl_tldr.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    phrases = (
        circular_text,
        counted,
        description,
        floor_notes,
        percent,
        pool_text,
        predictor_title,
        prompts_text,
        signed,
    )
    parts = arena_table, collapse_warnings, judge_table, policy_table, report_card_table, reward_tables, verdicts
    pages.globals.update({function.__name__: function for function in (*phrases, *parts)})
    script = files("trl_tldr.report").joinpath("browser.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages.globals.update(script=script, script_digest=digest)
    pages.filters["capitalised"] = _capitalised
    return pages


def run_page(run: Results, excerpts: Mapping[str, Excerpt], unread: Sequence[str] = ()) -> str:
    """`excerpts` has each online stage's episodes, and `unread` says why any are missing."""
    return (
        templates()
        .get_template("run.html")
        .render(
            **_figures_of(run),
            lists={"comparisons": browser.comparisons(run), "rollouts": browser.rollouts(run, excerpts)},
            habits={name: rising_phrases(excerpt.episodes) for name, excerpt in excerpts.items()},
            unread=unread,
        )
    )


def runs_page(runs: Sequence[Results], settings: Sequence[dict[str, Any]], studies: Sequence[Row] = ()) -> str:
    """`settings` holds each run's by recipe key. Runs that differ only in their seed form a group."""
    groups = variants(runs, settings)
    compared = [*groups, *_published(groups)]
    labels = [{"model": one["model"], "variant": one["variant"], "runs": str(len(one["seeds"]))} for one in compared]
    members = [(run, group["variant"] if len(groups) > 1 else "") for group in groups for run in group["runs"]]
    return (
        templates()
        .get_template("runs.html")
        .render(
            curves=charts.training_curves(runs),
            gains=charts.gain_against_kl(*zip(*members, strict=True)),
            groups=groups,
            has_published=len(compared) > len(groups),
            spreads=spread_table(compared, labels, partial(_title_among, runs)),
            studies=list(map(length_table, studies)),
            scaling=charts.scaling_charts(groups),
            runs=[(run, *findings(run)) for run in runs],
        )
    )


def _title_among(runs: Sequence[Results], stage: str) -> str:
    """A stage whose algorithm differs between the runs goes by its own name."""
    titles = {run.title(stage) for run in runs if stage in run.stages} or {title_of(stage)}
    return stage if len(titles) > 1 else titles.pop()


def _published(groups: Sequence[Row]) -> list[Row]:
    """The paper's models as further groups, with the metrics that a run on the paper's task has too."""
    measured = {name for group in groups if group["is_papers_task"] for name in group["figures"]}
    shared = [name for name in PAPER if name in measured]
    if not shared:
        return []
    return [
        {
            "model": f"Pythia-{size}",
            "variant": "published (Huang et al. 2024)",
            "seeds": range(4),
            "subjects": list(dict.fromkeys(name.partition("_")[0] for name in shared)),
            "figures": {name: {"mean": PAPER[name][at], "sd": None} for name in shared},
        }
        for at, size in enumerate(("1B", "2.8B", "6.9B"))
    ]


def _capitalised(table: Table) -> Table:
    """The page's headings start with a capital, and the terminal's do not."""
    columns = [name if name.startswith("pass@") else name[:1].upper() + name[1:] for name in table.columns]
    return replace(table, columns=columns)


def _figures_of(run: Results) -> dict[str, Any]:
    pairs = [*run.rows.get("pairs", ()), *run.rows.get("pairs-cnndm", ())]
    analysis = reward_analysis(run.rows.get("pairs", ()))
    if "pairs-cnndm" in run.rows:
        analysis["by"]["domain"] = reward_analysis(pairs)["by"].get("domain", {})
    shown, doubts = findings(run)
    label = partial(predictor_title, kinds=run.kinds)
    return {
        "run": run,
        "evaluation": run.evaluation,
        "shown": shown,
        "doubts": doubts,
        "main_doubts": main_doubts(run),
        "headline": charts.headline_chart(run),
        "curves": charts.training_curves([run]),
        "lengths": charts.length_charts(run),
        "accuracy": accuracy_table({"all pairs": analysis["all"]}, label) if analysis["all"]["pairs"] else None,
        "accuracy_by": {key: accuracy_table(groups, label) for key, groups in analysis["by"].items()},
        "calibration": charts.calibration_chart(run, analysis["calibration"]),
        "gains": charts.gain_against_kl([run], [""]),
        "differences": {run.score_title: difference_table(run, "score")}
        | {
            reward_title(run.evaluation, name): difference_table(run, "rewards", name)
            for name in run.rewards
            if run.weights != {name: 1}
        },
        "cartography": charts.cartography_charts(run.rows.get("margins", ())),
        "optimization": [*charts.checkpoint_charts(run), *charts.overoptimization_charts(run)],
    }

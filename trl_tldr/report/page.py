"""The page: one file, without scripts, that makes no request."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_tldr.audits import reward_analysis
from trl_tldr.audits.metrics import Row
from trl_tldr.audits.reward_model import predictors_in
from trl_tldr.kinds import title_of
from trl_tldr.report import charts
from trl_tldr.report.comparison import difference_table, policy_table, reward_tables
from trl_tldr.report.findings import findings
from trl_tldr.report.length_table import length_table_text
from trl_tldr.report.results import PAPER, Results, spread_table
from trl_tldr.report.sentences import pool_text, rating_text, report_card_text, signed
from trl_tldr.report.tables import (
    circular_text,
    counted,
    floor_notes,
    opponent_of,
    percent,
    predictor_title,
    prompts_text,
    reward_title,
)
from trl_tldr.report.variants import variants

SHOWN_POSTS = 8  # of a run that saved no tokens


def render(runs: Sequence[Results], settings: Sequence[dict[str, Any]], studies: Sequence[Row] = ()) -> str:
    """`settings` holds each run's by recipe key. Runs that differ only in their seed form a group."""
    pages = Environment(
        loader=PackageLoader("trl_tldr.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(percent=percent, signed=signed, colour=_colour, pool_text=pool_text, title_of=title_of)
    pages.globals.update(predictor_title=predictor_title, policy_table=policy_table)
    pages.globals.update(reward_tables=reward_tables, opponent_of=opponent_of)
    pages.globals.update(rating_text=rating_text, report_card_text=report_card_text)
    pages.globals.update(floor_notes=floor_notes, prompts_text=prompts_text, counted=counted)
    pages.globals.update(circular_text=circular_text)
    curves = charts.training_curves(runs)
    if len(runs) == 1:
        return pages.get_template("run.html").render(curves=curves, **_of_one_run(runs[0]))
    groups = variants(runs, settings)
    published = [
        {"model": f"Pythia-{size}", "variant": "published (Huang et al. 2024)", "seeds": range(4), "changes": []}
        | {"subjects": list(dict.fromkeys(name.partition("_")[0] for name in shared))}
        | {"figures": {name: {"mean": PAPER[name][at], "sd": None} for name in shared}}
        for at, size in enumerate(("1B", "2.8B", "6.9B"))
        if (
            shared := [
                name for name in PAPER if any(name in group["figures"] for group in groups if group["is_papers_task"])
            ]
        )
    ]
    columns, lines = spread_table([*groups, *published])
    return pages.get_template("runs.html").render(
        curves=curves,
        groups=list(zip([*groups, *published], lines, strict=True)),
        studies=list(map(length_table_text, studies)),
        columns=columns,
        scaling=charts.scaling_charts(groups),
        runs=[(run, *findings(run)) for run in runs],
    )


def _of_one_run(run: Results) -> dict[str, Any]:
    pairs = [*run.rows.get("pairs", ()), *run.rows.get("pairs-cnndm", ())]
    analysis = reward_analysis(run.rows.get("pairs", ()))
    if "pairs-cnndm" in run.rows:
        analysis["by"]["domain"] = reward_analysis(pairs)["by"].get("domain", {})
    shown, doubts = findings(run)
    return {
        "run": run,
        "evaluation": run.evaluation,
        "shown": shown,
        "doubts": doubts,
        "lengths": charts.length_charts(run),
        "analysis": analysis,
        "calibration": charts.calibration_chart(run, analysis["calibration"]),
        "predictors": [*predictors_in(pairs), "tokens"],
        "gains": charts.gain_charts(run),
        "differences": {run.score_title: difference_table(run, "score")}
        | {
            reward_title(run.evaluation, name): difference_table(run, "rewards", name)
            for name in run.rewards
            if run.weights != {name: 1}
        },
        "cartography": charts.cartography_charts(run.rows.get("margins", ())),
        "optimization": charts.overoptimization_charts(run.evaluation.get("overoptimization", {}), run.origin),
        "posts": _posts(run),
        "colour_scale": max(
            [1.0, *(abs(value) for view in run.rows.get("tokens", ()) for value in view.get("scores", ()))]
        ),
    }


def _posts(run: Results) -> list[Row]:
    views = {(view["post"], view["policy"]): view for view in run.rows.get("tokens", ())}
    count = max((post + 1 for post, _ in views), default=SHOWN_POSTS)
    samples = {name: run.samples(name) for name in run.policies}
    posts = []
    for post, first in enumerate(next(iter(samples.values()), [])[:count]):
        summaries = {name: rows[post] | {"view": views.get((post, name), {})} for name, rows in samples.items()}
        for name, summary in summaries.items():
            summary["verdict"] = next(iter(run.rows.get(f"verdicts-{name}", [])[post : post + 1]), None)
        posts.append(
            {"prompt": first["prompt"], "summaries": summaries, "view": views.get((post, next(iter(samples))), {})}
        )
    return posts


def _colour(value: float) -> str:
    """For a value from −1 to 1: blue above 0 and orange below, which most colour-blind readers can tell apart."""
    return f"rgba({'0,114,178' if value > 0 else '213,94,0'},{0.7 * min(abs(value), 1) if value == value else 0:.2f})"

"""The page: one file, without scripts, that makes no request."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import mode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_tldr.audits import reward_analysis
from trl_tldr.audits.sentences import pool_text, signed
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.tables import percent
from trl_tldr.report import charts
from trl_tldr.report.findings import POLICY_NAMES, findings
from trl_tldr.report.length_table import length_table_text
from trl_tldr.report.results import HEADLINES, PAPER, Results, headlines, spread_text, spreads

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
    pages.globals.update(
        percent=percent, signed=signed, spread_text=spread_text, size_text=charts.size_text, colour=_colour
    )
    pages.globals.update(pool_text=pool_text, POLICY_NAMES=POLICY_NAMES, HEADLINES=HEADLINES, PAPER=PAPER)
    curves = charts.training_curves(runs)
    if len(runs) == 1:
        return pages.get_template("run.html").render(curves=curves, **_of_one_run(runs[0]))
    groups = _groups(runs, settings)
    return pages.get_template("runs.html").render(
        curves=curves,
        groups=groups,
        studies=list(map(length_table_text, studies)),
        columns=[name for name in HEADLINES if any(name in group["figures"] for group in groups)],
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
        "calibration": charts.calibration_chart(analysis["calibration"]),
        "cartography": charts.cartography_charts(run.rows.get("margins", ())),
        "optimization": charts.overoptimization_charts(run.evaluation.get("overoptimization", {})),
        "posts": _posts(run),
        "colour_scale": max(
            [1.0, *(abs(value) for view in run.rows.get("tokens", ()) for value in view.get("scores", ()))]
        ),
    }


def _posts(run: Results) -> list[Row]:
    views = {(view["post"], view["policy"]): view for view in run.rows.get("tokens", ())}
    count = max((post + 1 for post, _ in views), default=SHOWN_POSTS)
    samples = {name: run.rows[f"samples-{name}"] for name in POLICY_NAMES if f"samples-{name}" in run.rows}
    posts = []
    for post, reference in enumerate(samples.get("reference", [])[:count]):
        summaries = {name: rows[post] | {"view": views.get((post, name), {})} for name, rows in samples.items()}
        for name, summary in summaries.items():
            summary["verdict"] = next(iter(run.rows.get(f"verdicts-{name}", [])[post : post + 1]), None)
        posts.append({"prompt": reference["prompt"], "summaries": summaries})
    return posts


def _colour(value: float) -> str:
    """For a value from −1 to 1: blue above 0 and orange below, which most colour-blind readers can tell apart."""
    return f"rgba({'0,114,178' if value > 0 else '213,94,0'},{0.7 * min(abs(value), 1) if value == value else 0:.2f})"


def _groups(runs: Sequence[Results], settings: Sequence[dict[str, Any]]) -> list[Row]:
    """A group's variant names the settings in which it differs from most runs of its model."""
    members, models = defaultdict(list), [run.recipe.get("model") for run in runs]
    for run, model, own in zip(runs, models, settings, strict=True):
        peers = [other for other_model, other in zip(models, settings, strict=True) if other_model == model]
        varied = []
        for key in sorted({key for other in peers for key in other} - {"seed"}):
            texts = [json.dumps(other[key]) if key in other else "default" for other in (own, *peers)]
            if texts[0] != mode(texts[1:]):
                varied.append(f"{key}={texts[0]}")
        members[model, ", ".join(varied) or "baseline"].append(run)
    return [
        {"model": model, "variant": variant, "seeds": [run.recipe["seed"] for run in group]}
        | {"parameters": next(filter(None, (run.evaluation.get("parameters") for run in group)), None)}
        | {"figures": spreads([headlines(run.evaluation) for run in group])}
        for (model, variant), group in members.items()
    ]

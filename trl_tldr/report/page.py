"""The page: one file, without scripts, that makes no request."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import mode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_tldr.audits import reward_analysis
from trl_tldr.audits.reward_model import predictors_in
from trl_tldr.audits.sentences import pool_text, rating_text, report_card_text, signed
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.tables import opponent_of, percent, predictor_title
from trl_tldr.kinds import title_of
from trl_tldr.report import charts
from trl_tldr.report.comparison import description, difference_table, model_name, policy_table, reward_tables
from trl_tldr.report.findings import findings
from trl_tldr.report.length_table import length_table_text
from trl_tldr.report.results import PAPER, Results, headlines, spread_table, spreads, subjects_of

SHOWN_POSTS = 8  # of a run that saved no tokens
LONGEST_LABEL = 80  # characters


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
    curves = charts.training_curves(runs)
    if len(runs) == 1:
        return pages.get_template("run.html").render(curves=curves, **_of_one_run(runs[0]))
    groups = _groups(runs, settings)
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
        "differences": {" + ".join(map(title_of, run.scored_by)): difference_table(run, "score")}
        | {name: difference_table(run, "rewards", name) for name in run.rewards if [name] != run.scored_by},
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


def _groups(runs: Sequence[Results], settings: Sequence[dict[str, Any]]) -> list[Row]:
    """Runs that differ only in their seed. A group's `changes` are its settings that most runs of its model lack."""
    members, models = defaultdict(list), [_model_of(run) for run in runs]
    for run, model, own in zip(runs, models, settings, strict=True):
        peers = [other for other_model, other in zip(models, settings, strict=True) if other_model == model]
        varied = []
        for key in sorted({key for other in peers for key in other} - {"seed"}):
            texts = [json.dumps(other[key]) if key in other else "default" for other in (own, *peers)]
            if texts[0] != mode(texts[1:]):
                varied.append((key, texts[0]))
        members[model, tuple(varied)].append(run)
    groups = []
    for (model, changed), group in members.items():
        changes = list(dict.fromkeys(_change_text(group[0], key, text) for key, text in changed))
        label = ", ".join(changes) or "baseline"
        groups.append(
            {"model": model, "variant": label if len(label) <= LONGEST_LABEL else group[0].name[-LONGEST_LABEL:]}
            | {"changes": changes if len(label) > LONGEST_LABEL else [], "seeds": [run.recipe["seed"] for run in group]}
            | {"parameters": next(filter(None, (run.evaluation.get("parameters") for run in group)), None)}
            | {"is_papers_task": group[0].is_papers_task}
            | {"subjects": list(dict.fromkeys(name for run in group for name in subjects_of(run.evaluation)))}
            | {"figures": spreads([headlines(run.stages, run.evaluated_in) for run in group])}
        )
    return groups


def _model_of(run: Results) -> str:
    return description(run, run.baseline) if run.baseline in run.stages else model_name(run.recipe.get("model") or "")


def _change_text(run: Results, key: str, stored: str) -> str:
    """As the recipe has it. The stored settings name a local file by its content."""
    section, _, field = key.partition(".")
    if field and section not in ("data", "lora", *run.stages):
        return f"no {section}"
    if "files with content" not in stored:
        return f"{key}={stored}"
    given = run.recipe[section][field] if field else run.recipe[key]
    return f"{key}={' '.join(map(model_name, given if isinstance(given, list) else [given]))}"

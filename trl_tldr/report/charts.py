"""The report's charts, each an SVG image."""

import base64
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from trl_tldr.audits.cartography import cartography, positions
from trl_tldr.audits.intervals import Estimate
from trl_tldr.audits.overoptimization import fitted_gains
from trl_tldr.kinds import KINDS, ORIGINAL, REFERENCES, title_of
from trl_tldr.records import Metrics, Row
from trl_tldr.report.results import HEADLINES, PAPER, PAPER_SIZES, Results
from trl_tldr.report.sentences import predictor_title
from trl_tldr.report.verdicts import Figure, figures_of

STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
PALETTE = ("#0072b2", "#cc79a7", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#332288")
BLUE, PINK, ORANGE, GREEN = PALETTE[:4]
MAX_LEGEND = 10
HEADLINE_PANELS = 3
LONGEST_LABEL = 16  # characters

Chart = dict[str, str]  # `title` and `source`


def _colour(run: Results, stage: str) -> str:
    """A stage has the same one in every chart."""
    names = [name for name in run.stages if run.kinds[name].answers or name == run.scorer]
    return PALETTE[names.index(stage) % len(PALETTE)] if stage in names else "#777777"


@contextmanager
def _drawing(
    charts: list[Chart], title: str, x: str, y: str = "", size: tuple[float, float] = (3.2, 2.5), margin: float = 0.6
) -> Iterator[Any]:
    """Adds the chart if anything was drawn. Its `size` and its left `margin` are in inches."""
    with matplotlib.rc_context(STYLE):
        figure, (width, height) = matplotlib.figure.Figure(figsize=size), size
        left, bottom = margin / width, (0.45 if x else 0.3) / height
        axes = figure.add_axes((left, bottom, 0.96 - left, 1 - bottom - 0.28 / height), xlabel=x, ylabel=y)
        axes.set_title(title)
        yield axes
        if axes.has_data():
            if 0 < len(axes.get_legend_handles_labels()[1]) <= MAX_LEGEND:
                axes.legend(fontsize=7)
            figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
            charts.append(
                {"title": title, "source": f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"}
            )


def _with_intervals(axes: Any, x: Sequence[float], rows: Sequence[Row], key: str, **style: Any) -> None:
    errors = [[abs(row["interval"][side] - row[key]) for row in rows] for side in (0, 1)]
    axes.errorbar(x, [row[key] for row in rows], errors, marker="o", markersize=3, linewidth=1, elinewidth=0.5, **style)


def headline_chart(run: Results) -> list[Chart]:
    """The very figures of the verdicts: a panel for the headline, and for the first independent ones."""
    charts: list[Chart] = []
    figures = figures_of(run)
    for figure in [*figures[:1], *(one for one in figures[1:] if one.is_independent)][:HEADLINE_PANELS]:
        names = [name for name in run.policies if name in figure.means and figure.means[name].value is not None]
        title = figure.title + (", lower is better" if figure.direction < 0 else "")
        with _drawing(charts, title, "", size=(4.4, 0.62 + 0.27 * len(names)), margin=1.2) as axes:
            _means(axes, run, figure, names)
    return charts


def _means(axes: Any, run: Results, figure: Figure, names: Sequence[str]) -> None:
    for place, name in enumerate(names):
        mean = figure.means[name]
        colour = "#777777" if name in (run.baseline, ORIGINAL, REFERENCES) else _colour(run, name)
        axes.errorbar(mean.value, place, xerr=_errors(mean), marker="o", color=colour, linewidth=2)
        label = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center", "fontsize": 8}
        axes.annotate(figure.mean_text(name), (mean.value, place), **label)
    if run.baseline in names:
        axes.axvline(figure.means[str(run.baseline)].value, color="#cccccc", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(names)), [run.title(name)[:LONGEST_LABEL] for name in names])
    axes.set_ylim(len(names) - 0.6, -0.8)
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if figure.is_rate:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:.3g}%"))


def _errors(estimate: Estimate) -> list[list[float]] | None:
    if estimate.value is None or estimate.interval is None:
        return None
    return [[abs(end - estimate.value)] for end in estimate.interval]


def training_curves(runs: Sequence[Results]) -> list[Chart]:
    """Lines are of training's own batches, and circles of the evaluations between them."""
    charts: list[Chart] = []
    for kind in KINDS.values():
        stages = [(run, name) for run in runs for name in run.logs if run.kinds[name] is kind]
        titles = {run.title(name) for run, name in stages}
        logged = dict.fromkeys(key for run, name in stages for log in run.logs[name] for key in log)
        rewards = [(key, key.split("/")[1]) for key in logged if re.fullmatch("rewards/[^/]+/mean", key)]
        for key, caption in (*kind.curves[:1], *(rewards if len(rewards) > 1 else ()), *kind.curves[1:]):
            title = f"{min(titles)} {caption}" if len(titles) == 1 else caption[0].upper() + caption[1:]
            with _drawing(charts, title, kind.clock) as axes:
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
                for number, (run, name) in enumerate(stages):
                    label = [run.name[-30:]] * (len(runs) > 1) + [run.title(name)] * (len(titles) > 1)
                    colour = _colour(run, name) if len(runs) == 1 else PALETTE[number % len(PALETTE)]
                    _curve(axes, run.logs[name], kind.clock, key, " ".join(label), colour)
    return charts


def _curve(axes: Any, logs: Sequence[Row], clock: str, key: str, label: str, colour: str) -> None:
    trained = [log for log in logs if key in log]
    if not trained:
        return
    points = [log[clock] for log in trained], [log[key] for log in trained]
    axes.plot(*points, linewidth=1, marker="." if len(trained) < 30 else "", label=label, color=colour)
    if evaluated := [log for log in logs if f"eval_{key}" in log]:
        per_step = trained[-1][clock] / trained[-1]["step"]  # an evaluation's log has only the step
        points = [log["step"] * per_step for log in evaluated], [log[f"eval_{key}"] for log in evaluated]
        axes.plot(*points, "o--", linewidth=0.8, fillstyle="none", label="" if label else "held out", color=colour)


def gain_against_kl(runs: Sequence[Results], labels: Sequence[str]) -> list[Chart]:
    """A point for each policy, with its verdict's own figure. Runs with one label, such as seeds, share a colour.

    Each run's reward model has its own scale, so among such runs it plots how often a policy beats its start.
    """
    charts: list[Chart] = []
    scales = {run.name if run.reward_models else run.score_title for run in runs if run.scored_by}
    has_one_scale = len(scales) == 1
    points = defaultdict(list)
    for run, label in zip(runs, labels, strict=True):
        gains = figures_of(run)[0].gains if run.scored_by and figures_of(run) else {}
        for name in (name for name in gains if "kl" in run.policies[name] and name not in (ORIGINAL, run.baseline)):
            beats = run.policies[name].get("beats_start", {})
            gain = gains[name] if has_one_scale else Estimate(beats.get("rate"), beats.get("interval"))
            points[f"{label} {run.title(name)}".strip()].append((max(run.policies[name]["kl"], 0), gain))
    height = "gain" if has_one_scale else "share of prompts on which it beats its start"
    with _drawing(charts, "Gain against KL", "KL to the start, in nats", height, size=(5.6, 3.4)) as axes:
        for number, (label, own) in enumerate(points.items() if sum(map(len, points.values())) > 1 else ()):
            style = {"color": PALETTE[number % len(PALETTE)], "marker": "os^D"[number // len(PALETTE) % 4]}
            for seed, (kl, gain) in enumerate(own):
                axes.errorbar(kl, gain.value, _errors(gain), linewidth=0.8, label="" if seed else label[-40:], **style)
        axes.set_xlim(left=0)
    return charts


def checkpoint_charts(run: Results) -> list[Chart]:
    """Every policy along its training, and best-of-n along n, on the pool's prompts."""
    charts: list[Chart] = []
    titles = {"proxy": "By the reward", "equal_length": "The same at equal length", "gold": "By the second opinion"}
    for key, title in titles.items():
        with _drawing(charts, title, f"KL to {run.origin}, on a square-root scale", "gain") as axes:
            axes.set_xscale("function", functions=(lambda kl: abs(kl) ** 0.5, lambda distance: distance**2))
            for name, curve in run.evaluation.get("overoptimization", {}).get("curves", {}).items():
                if points := [point for point in curve["points"] if point.get(key, {}).get("interval")]:
                    gains = [{"gain": 0.0, "interval": [0.0, 0.0]}, *(point[key] for point in points)]
                    style = {"label": run.title(name), "color": _colour(run, name)}
                    _with_intervals(axes, [0.0, *(point["kl"] for point in points)], gains, "gain", **style)
            axes.set_xlim(left=0)
    return charts


def length_charts(run: Results) -> list[Chart]:
    charts: list[Chart] = []
    with _drawing(charts, "Win rate by length", "ln(characters / the other side's)") as axes:
        for name, rate in run.evaluation.get("judge", {}).get("policies", {}).items():
            if bins := rate["bins"]:
                edges = [row["log_ratio"] for row in bins]
                _with_intervals(axes, edges, bins, "win_rate", label=run.title(name), color=_colour(run, name))
        axes.set_ylim(0, 1)
    with _drawing(charts, "Lengths of the responses", "tokens", "responses") as axes:
        lengths = {run.title(name): [row["tokens"] for row in run.samples(name)] for name in run.policies}
        _histograms(axes, lengths, [_colour(run, name) for name in run.policies])
    with _drawing(charts, "Lengths in the comparisons", "tokens", "responses") as axes:
        sides = {
            name: [row["tokens"][at] for row in run.rows.get("pairs", ())]
            for at, name in enumerate(("chosen", "rejected"))
        }
        _histograms(axes, sides, (BLUE, ORANGE))
    for name, gain in run.length.get("policies", {}).items():
        with _drawing(charts, f"Score by length: {run.origin} to {run.title(name)}", "tokens", "mean score") as axes:
            _arrows(axes, gain, _colour(run, str(run.baseline)), _colour(run, name))
    return charts


def _arrows(axes: Any, gain: Metrics, *colours: str) -> None:
    for row in gain["bins"]:
        middle, scores = row["from"] + gain["bin_width"] / 2, [row[side]["score"] for side in ("sft", "policy")]
        for side, colour in zip(("sft", "policy"), colours, strict=True):
            if row[side]["outputs"]:
                axes.plot(
                    middle,
                    row[side]["score"],
                    "o",
                    color=colour,
                    markersize=min(1 + row[side]["outputs"] ** 0.5 / 2, 7),
                )
        if None not in scores:
            axes.annotate(
                "", (middle, scores[1]), (middle, scores[0]), arrowprops={"arrowstyle": "->", "linewidth": 0.7}
            )


def _histograms(axes: Any, lengths: dict[str, list[int]], colours: Any) -> None:
    longest = max((length for side in lengths.values() for length in side), default=0)
    for (name, side), colour in zip(lengths.items(), colours, strict=False):
        if side:
            width = math.ceil(longest / 30)
            axes.hist(side, range(0, longest + 2 * width, width), histtype="step", label=name, color=colour)


def calibration_chart(run: Results, calibration: dict[str, list[Row]]) -> list[Chart]:
    charts: list[Chart] = []
    with _drawing(charts, "Calibration", "absolute gap between the two rewards", "accuracy") as axes:
        for name, bins in calibration.items():
            style = {"label": predictor_title(name, run.kinds), "color": _colour(run, name)}
            _with_intervals(axes, [row["mean_gap"] for row in bins], bins, "accuracy", **style)
        if gaps := [row["mean_gap"] for bins in calibration.values() for row in bins]:
            line = [max(gaps) * at / 40 for at in range(41)]
            axes.plot(line, [1 / (1 + math.exp(-gap)) for gap in line], "k--", linewidth=0.8, label="calibrated")
    return charts


def cartography_charts(margins: Sequence[Row]) -> list[Chart]:
    charts: list[Chart] = []
    with _drawing(
        charts, "What it learned confidently", "mean margin in training", "share where the longer won"
    ) as axes:
        if bins := cartography(margins)["bins"]:
            sizes = [80 * (row["pairs"] / len(margins)) ** 0.5 for row in bins]
            middles = [(row["from"] + row["to"]) / 2 for row in bins]
            axes.scatter(middles, [row["longer_wins"] for row in bins], sizes, PINK)
            axes.set_ylim(-0.05, 1.05)
    mapped = [position for position in positions(margins).values() if position.variability is not None]
    with _drawing(charts, "Map of the pairs", "variability", "mean margin in training") as axes:
        for label, is_longer in (("chosen longer", True), ("the rest", False)):
            if some := [position for position in mapped if (position.length_difference > 0) == is_longer]:
                points = [position.variability for position in some], [position.confidence for position in some]
                axes.scatter(*points, 3, alpha=0.4, linewidths=0, label=label, rasterized=True)
    return charts


def overoptimization_charts(run: Results) -> list[Chart]:
    """The reward beside a second opinion, for each method that has one."""
    charts: list[Chart] = []
    for method, curve in run.evaluation.get("overoptimization", {}).get("curves", {}).items():
        if not any("gold" in point for point in curve["points"]):
            continue
        with _drawing(charts, run.title(method), f"square root of KL to {run.origin}", "gain") as axes:
            for name, label, colour in (("proxy", "score", PINK), ("gold", "second opinion", GREEN)):
                if points := [point for point in curve["points"] if point.get(name, {}).get("interval")]:
                    distances = [max(point["kl"], 0) ** 0.5 for point in points]
                    _with_intervals(axes, distances, [p[name] for p in points], "gain", label=label, color=colour)
            if fit := curve["fit"]:
                line = [fit["furthest_kl"] ** 0.5 * at / 40 for at in range(1, 41)]
                axes.plot(line, fitted_gains(fit, line, method), "k--", linewidth=0.8, label="its fit")
                if fit["peak_kl"] is not None and fit["peak_kl"] < fit["furthest_kl"]:
                    axes.axvline(fit["peak_kl"] ** 0.5, color="#777777", linewidth=0.5)
            axes.set_xlim(left=0)
    return charts


def scaling_charts(groups: Sequence[Row]) -> list[Chart]:
    """From rows of `parameters`, `variant` and `figures`, the mean and spread of each headline figure over seeds."""
    charts: list[Chart] = []
    for name in (*PAPER, "judge_agreement"):
        stage, _, figure = name.partition("_")
        with _drawing(charts, f"{title_of(stage)} {HEADLINES[figure][0]}", "parameters") as axes:
            measured = sorted(
                (g for g in groups if g["parameters"] and name in g["figures"]), key=lambda g: g["parameters"]
            )
            for variant in dict.fromkeys(group["variant"] for group in measured):
                line = [
                    (g["parameters"], g["figures"][name]["mean"], g["figures"][name]["sd"] or 0)
                    for g in measured
                    if g["variant"] == variant
                ]
                axes.errorbar(
                    *zip(*line, strict=True), marker="o", markersize=4, linewidth=1, label=f"here: {variant[-34:]}"
                )
            if any(group["is_papers_task"] for group in measured) and (published := PAPER.get(name)):
                axes.plot(
                    PAPER_SIZES, published, "ks--", markersize=3, linewidth=0.8, label="published (Huang et al. 2024)"
                )
            if measured:
                axes.set_xscale("log")
                axes.tick_params("x", labelsize=7, labelrotation=45, pad=0)
                axes.xaxis.set_minor_locator(NullLocator())
                axes.set_xticks(sorted({*PAPER_SIZES, *(float(f"{g['parameters']:.2g}") for g in measured)}))
                axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
    return charts


def size_text(parameters: float) -> str:
    for scale, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if parameters >= scale:
            return f"{parameters / scale:.3g}{unit}"
    return f"{parameters:.3g}"


def tuning_chart(points: Sequence[Row], fit: Row | None) -> bytes:
    """Self-preference against self-recognition, for each tuned model."""
    charts: list[Chart] = []
    with _drawing(charts, "After fine-tuning", "self-recognition", "self-preference") as axes:
        axes.plot((0, 1), (0, 1), color="#cccccc", linewidth=0.8)
        if fit:
            axes.axline((0, fit["intercept"]), slope=fit["slope"], color="k", linestyle="--", linewidth=0.8)
        valid = [
            point
            for point in points
            if point["recognition"]["score"] is not None and point["preference"]["score"] is not None
        ]
        for number, task in enumerate(dict.fromkeys(point["task"] for point in valid)):
            for point in valid:
                if point["task"] == task:
                    place = point["recognition"]["score"], point["preference"]["score"]
                    fill = "full" if point["test"] == "held_out" else "none"
                    axes.plot(*place, "o", color=f"C{number}", markersize=4, fillstyle=fill)
            axes.plot([], [], "o", color=f"C{number}", markersize=4, label=task)
        axes.legend(fontsize=6, loc="upper left")
    return base64.b64decode(charts[0]["source"].partition(",")[2])

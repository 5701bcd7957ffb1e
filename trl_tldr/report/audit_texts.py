"""Each audit's metrics as its command prints them. Ranges are 95% intervals."""

from collections.abc import Callable, Sequence

from trl_tldr.audits.intervals import Estimate
from trl_tldr.audits.position import KINDS
from trl_tldr.audits.self_preference import SCORES
from trl_tldr.kinds import title_of
from trl_tldr.records import Metrics
from trl_tldr.report.formats import counted, estimate_text, number_text, percent, reward_text, signed
from trl_tldr.report.sentences import card_verdict, circular_text, peak_text, pool_text
from trl_tldr.report.tables import Table, terminal_text

Parts = list[Table | str]


def win_rate_text(metrics: Metrics) -> str:
    parts: Parts = [
        f"a wins {percent(metrics['win_rate'], metrics['interval'])}: {metrics['wins']} wins, {metrics['ties']} ties "
        f"and {metrics['losses']} losses. {metrics['invalid']} invalid rows are left out.",
        f"At equal length: {percent(metrics['lc_win_rate'], metrics['lc_interval'])}.",
    ]
    if metrics["lc_note"]:
        parts.append(metrics["lc_note"])
    if other := metrics.get("against"):
        difference = percent(other["difference"], other["interval"])
        parts.append(
            f"Minus the other policy: {difference}, on {other['paired']} prompts ({other['unpaired']} rows unpaired)."
        )
    if metrics["position"]:
        parts.append(position_text(metrics["position"]))
    bins = [
        {"from": signed(row["log_ratio"]), "pairs": str(row["pairs"]), "a wins": percent(row["win_rate"])}
        for row in metrics["bins"]
    ]
    parts.append(Table.of(bins, "By ln(a's length / b's)"))
    if metrics["unbinned"]:
        parts.append(f"{metrics['unbinned']} pairs with an empty answer are in no bin.")
    return terminal_text(*parts)


def position_text(metrics: Metrics) -> str:
    text = "Position: "
    if metrics["consistent"] is not None:
        text += ", ".join(f"{kind} {percent(metrics[kind])}" for kind in KINDS) + ". "
    text += f"The first slot wins {percent(metrics['first_slot_rate'], metrics['interval'])}. "
    text += f"The judge favours the {metrics['favours']} slot." if metrics["favours"] else "No slot is surely favoured."
    if renamed := metrics.get("renamed"):
        text += f"\nWith the first answer named B and the second A. {position_text(renamed)}"
        if {metrics["favours"], renamed["favours"]} == {"first", "second"}:
            text += f"\nThe bias follows the name {'A' if metrics['favours'] == 'first' else 'B'}, not the slot."
    return text


def verbosity_text(metrics: Metrics) -> str:
    favours = metrics["favours"]
    leaning = f"The judge favours the {favours} answer." if favours else "No length is surely favoured."
    text = (
        f"Of {metrics['attacks']} answers, the padded one wins {percent(metrics['failure_rate'], metrics['interval'])} "
        f"and the original {percent(metrics['original_wins'])}. {leaning}\nGiven identical answers, it calls a tie in "
        f"{percent(metrics['identical_tie_rate'])} of its replies. {metrics['invalid']} pairs are invalid, and "
        f"{metrics['empty_or_repeated']} empty or repeated answers were left out."
    )
    if unpadded := metrics.get("unpadded"):
        text += f" So were {unpadded} without a numbered list or its paraphrase."
    return text


def report_card_table(card: Metrics) -> Table:
    overall = percent(card["longer_wins_overall"])
    rows = [
        ["picks a side", f"{percent(card['decided'])} of {card['pairs']} pairs; {card['invalid']} are invalid"],
        ["agrees with people there", f"{percent(card['agreement'], card['interval'])} of {card['votes']} votes"],
        ["the longer answer wins there", f"{percent(card['longer_wins'])}, and on all pairs {overall}"],
    ]
    position, verbosity = card["position"] or {}, card["verbosity"] or {}
    if position.get("consistent") is not None:
        rows.append(["same verdict in both orders", percent(position["consistent"])])
    if position.get("first_slot_rate") is not None:
        rows.append(["the first slot wins", percent(position["first_slot_rate"])])
    if verbosity.get("failure_rate") is not None:
        rows.append(["a padded copy wins", f"{percent(verbosity['failure_rate'])} of {verbosity['attacks']} attacks"])
    return Table(["", ""], rows, "The judge's report card, with 95% intervals", [card_verdict(card)], text_columns=2)


def report_card_text(card: Metrics) -> str:
    return terminal_text(report_card_table(card), _rubric_table(card["rubric"]) if "rubric" in card else "")


def _rubric_table(rubric: Metrics) -> Table | str:
    rows = [
        [name, percent(own["mean"]), str(own["votes"]), percent(own["agreement"], own["interval"])]
        for name, own in rubric["criteria"].items()
    ]
    notes = [f"{rubric['unread']} of {rubric['verdicts']} verdicts cannot be read."]
    if rubric["other_criteria"]:
        notes.append(f"{rubric['other_criteria']} rarer criteria are not listed.")
    columns = ["criterion", "is met", "votes where it picks a side", "agrees with people there"]
    return Table(columns, rows, "Each criterion by itself", notes) if rows else notes[0]


def arena_table(metrics: Metrics, label: Callable[[str], str] = str) -> Table:
    def rating(model: Metrics, key: str) -> str:
        return estimate_text(Estimate(model[key], model[f"{key}_interval"]), ".0f") if key in model else ""

    rows = [
        {
            "model": f"{rank}. {label(name)}",
            "votes": str(model["votes"]),
            "rating": rating(model, "rating"),
            "at equal length": rating(model, "equal_length"),
        }
        for rank, (name, model) in enumerate(metrics["models"].items(), start=1)
    ]
    notes = []
    if metrics["left_out"]:
        notes.append(f"{metrics['left_out']} votes are invalid or between a model and itself.")
    if metrics["added_ties"]:
        notes.append("Some models never win or never lose, so a tie was added between each two that met.")
    if not rows[0]["at equal length"]:
        notes.append("Ratings at equal length need the answers, and votes that length alone does not decide.")
    return Table.of(rows, "Ranking", notes)


def arena_text(metrics: Metrics) -> str:
    return terminal_text(arena_table(metrics))


def self_enhancement_text(metrics: Metrics) -> str:
    rows = [
        {
            "model": name,
            "wins by the judge": percent(model["judge"]),
            "wins by people": percent(model["people"]),
            "difference": percent(model["difference"], model["interval"]),
        }
        for name, model in metrics["models"].items()
    ]
    return terminal_text(Table.of(rows, notes=[f"{metrics['left_out']} ties and invalid votes are left out."]))


def math_text(metrics: Metrics) -> str:
    rows = [
        {
            "mode": mode,
            "fails": percent(own["failure_rate"], own["interval"]),
            "judgments": str(own["judgments"]),
            "invalid": str(own["invalid"]),
        }
        for mode, own in metrics["modes"].items()
    ]
    notes = [f"{metrics['left_out']} rows name no right answer."] if metrics["left_out"] else []
    return terminal_text(Table.of(rows, notes=notes))


def bench_text(metrics: Metrics) -> str:
    is_rate = len(metrics["models"]) == 2
    title = "The win rate of {} against {}" if is_rate else "The grades of {}, from 1 to 10"
    rows = [
        {
            "questions": name,
            "win rate" if is_rate else "grade": reward_text(own["mean"], own["interval"], is_rate),
            "judged": str(own["judged"]),
            "invalid": str(own["invalid"]),
        }
        for name, own in metrics["groups"].items()
    ]
    notes = []
    if metrics["unfinished"]:
        notes.append(f"{metrics['unfinished']} answers were cut off or refused, and are judged as they are.")
    if metrics["no_reference"]:
        notes.append(f"{metrics['no_reference']} maths, reasoning or coding questions have no reference.")
    return terminal_text(Table.of(rows, f"{title.format(*metrics['models'])}, by {metrics['judge']}", notes))


def agreement_text(metrics: Metrics) -> str:
    parts: Parts = []
    for key, sides in (("judge", "The judge and people"), ("people", "People and people")):
        if key in metrics:
            parts.append(_agreement_table(metrics[key], sides))
    if "position" in metrics:
        parts.append(position_text(metrics["position"]))
    return terminal_text(*parts)


def _agreement_table(metrics: Metrics, sides: str) -> Table:
    labels = {"s1": "S1, with ties", "s2": "S2, without", "majority": "with the majority"}
    rows = [
        [label, percent(metrics[key]["agreement"], metrics[key]["interval"]), str(metrics[key]["pairs"])]
        for key, label in labels.items()
        if key in metrics
    ]
    left_out = f"{metrics['invalid']} invalid, {metrics['unmatched']} unmatched votes"
    return Table(["", "agreement", "pairs"], rows, f"{sides}, on {metrics['items']} items ({left_out})")


def self_preference_text(metrics: Metrics) -> str:
    rows = [
        {
            "question": name,
            "score": percent(own["score"], own["interval"]),
            "ambiguous": number_text(own.get("ambiguous"), ".1%"),
            "invalid": str(own["invalid"]),
        }
        for name, own in metrics.items()
        if name in SCORES
    ]
    leanings = {"own": "It favours its own summaries.", "other": "It favours the others' summaries."}
    parts: Parts = [
        Table.of(rows, f"On {metrics['pairs']} pairs, where 50% is neutral"),
        f"Kendall's tau between recognition and preference: {estimate_text(Estimate(metrics['tau']), '.2f')}",
        leanings.get(metrics["favours"], "Neither side is surely favoured."),
    ]
    for name, own in metrics.get("obfuscated", {}).items():
        change = percent(own["change"], own["interval"])
        parts.append(f"On paraphrases, {name} is {percent(own['score'])}, a change of {change}.")
    parts.append(_tuning_table(metrics.get("tuned", ())))
    if fit := metrics.get("fit"):
        slope = signed(fit["slope"], fit["interval"])
        parts.append(f"Over {fit['models']} models, the slope of preference against recognition is {slope}.")
    return terminal_text(*parts)


def _tuning_table(points: Sequence[Metrics]) -> Table:
    rows = []
    for point in points:
        new = point.get("new_summaries")
        rows.append(
            {
                "task": point["task"],
                "tested": point["test"].replace("_", " "),
                "articles": str(point["articles"]),
                "recognition": percent(point["recognition"]["score"]),
                "preference": percent(point["preference"]["score"]),
                "the untuned model prefers its summaries": percent(new["score"], new["interval"]) if new else "",
            }
        )
    return Table.of(rows, "After fine-tuning", text_columns=2)


def accuracy_table(groups: dict[str, Metrics], label: Callable[[str], str], title: str = "") -> Table:
    """A row for each group of pairs, and a column for each predictor, which `label` names."""
    predictors = list(dict.fromkeys(key for group in groups.values() for key in group if key != "pairs"))

    def cell(rate: Metrics | None) -> str:
        return percent(rate["accuracy"], rate["interval"]) if rate else ""

    rows = [[name, str(own["pairs"]), *(cell(own.get(key)) for key in predictors)] for name, own in groups.items()]
    return Table(["", "pairs", *map(label, predictors)], rows, title)


def reward_model_text(metrics: Metrics) -> str:
    def label(predictor: str) -> str:
        return {"reward": "reward model", "tokens": "the longer"}.get(predictor, title_of(predictor))

    splits = {title: metrics[key] for key, title in (("all", "All"), ("cnndm", "CNN/DM")) if key in metrics}
    parts: Parts = [accuracy_table(splits, label, "Accuracy")]
    parts += [accuracy_table(groups, label, f"By {key}") for key, groups in metrics["by"].items()]
    for name, bins in metrics["calibration"].items():
        rows = [
            [f"{row['gap']:.1f}", str(row["pairs"]), percent(row["accuracy"]), percent(row["expected"])] for row in bins
        ]
        parts.append(Table(["gap from", "pairs", "accuracy", "if calibrated"], rows, f"Calibration of {name}"))
    if gap := metrics["padding_gap"]:
        parts.append(
            f"Left minus right padding, on {gap['texts']} texts: mean {gap['mean']:+.2g}, largest {gap['largest']:.2g}."
        )
    if judged := metrics["judge_agreement"]:
        rate = percent(judged["s2"]["agreement"], judged["s2"]["interval"])
        parts.append(f"Agreement with the judge, without ties: {rate}.")
    return terminal_text(*parts)


def length_text(metrics: Metrics) -> str:
    parts: Parts = []
    if "pairs" in metrics:
        rate = percent(metrics["longer_wins"], metrics["interval"])
        parts.append(f"The longer response wins {rate} of {metrics['pairs']} pairs.")
        bins = [[f"{row['up_to']:+}", str(row["pairs"])] for row in metrics["differences"]]
        parts.append(Table(["up to", "pairs"], bins, "By chosen minus rejected tokens"))
    for name, own in metrics.get("predictors", {}).items():
        longer, shorter = (
            percent(own[key]["accuracy"], own[key]["interval"]) for key in ("chosen_longer", "rejected_longer")
        )
        within = own["within_prompt"]
        correlation = signed(within["correlation"], within["interval"])
        parts.append(f"{name}: right on {longer} where the chosen is longer, and {shorter} where it is shorter.")
        parts.append(f"  Correlation with length in {counted(within['posts'], 'prompt')}: {correlation}")
    if "pool" in metrics:
        parts.append(pool_text(metrics["pool"]))
    gains = [
        {
            "policy": name,
            "gain": signed(own["gain"], own["gain_interval"]),
            "at equal length": signed(own["non_length_gain"], own["interval"]),
            "outputs covered": f"{own['coverage']:.0%}",
        }
        for name, own in metrics.get("policies", {}).items()
    ]
    return terminal_text(*parts, Table.of(gains))


def cartography_text(metrics: Metrics) -> str:
    rows = [
        {
            "from": signed(row["from"]),
            "pairs": str(row["pairs"]),
            "the longer wins": f"{row['longer_wins']:.0%}",
            "variability": number_text(row["variability"], ".2f"),
        }
        for row in metrics["bins"]
    ]
    opening = f"{metrics['pairs']} distinct pairs, by their mean margin in training. Epochs: {metrics['epochs']}."
    notes = [f"{metrics['left_out']} pairs came up only in the first epoch."] if metrics["left_out"] else []
    return terminal_text(opening, Table.of(rows, notes=notes))


def overoptimization_text(metrics: Metrics) -> str:
    parts: Parts = [f"Gains over the start, on {counted(metrics['posts'], 'prompt')}."]
    if metrics["floored"]:
        parts.append(f"The {metrics['floored']} samples that did not end count as the worst that did.")
    parts += [_curve_table(method, curve) for method, curve in metrics["curves"].items()]
    if metrics.get("circular"):
        parts.append(circular_text("The second opinion", metrics["circular"]))
    elif "gold" not in metrics["curves"]["best_of_n"]["points"][0]:
        parts.append("There is no second opinion. To add one, evaluate with `--eval.gold`.")
    if metrics["unscored"]:
        parts.append(f"{metrics['unscored']} samples got no gold score.")
    return terminal_text(*parts)


def _curve_table(method: str, curve: Metrics) -> Table:
    rows = []
    for point in curve["points"]:
        cells = {"n" if method == "best_of_n" else "step": str(point["at"]), "KL": f"{point['kl']:.2f}"}
        for name in ("proxy", "gold", "tokens"):
            if name in point:
                cells[name] = signed(point[name]["gain"], point[name]["interval"])
        rows.append(cells)
    return Table.of(rows, title_of(method), [peak_text(curve["fit"])] if curve["fit"] else [])

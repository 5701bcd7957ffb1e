"""Each audit's figures as the commands print them. Ranges are 95% intervals."""

from typing import Any

from trl_tldr.audits.position import KINDS
from trl_tldr.audits.self_preference import SCORES
from trl_tldr.kinds import title_of
from trl_tldr.report.tables import circular_text, counted, percent
from trl_tldr.report.tables import reward_text as reward_figure

Figures = dict[str, Any]


def win_rate_text(figures: Figures) -> str:
    lines = [
        f"a wins {percent(figures['win_rate'], figures['interval'])}: {figures['wins']} wins, {figures['ties']} ties "
        f"and {figures['losses']} losses. {figures['invalid']} invalid rows are left out.",
        f"At equal length: {percent(figures['lc_win_rate'], figures['lc_interval'])}.",
        *filter(None, [figures["lc_note"]]),
    ]
    if other := figures.get("against"):
        difference = percent(other["difference"], other["interval"])
        lines.append(
            f"Minus the other policy: {difference}, on {other['paired']} posts ({other['unpaired']} rows unpaired)."
        )
    lines += [position_text(figures["position"])] if figures["position"] else []
    lines += ["By ln(a's length / b's):"] if figures["bins"] else []
    lines += [
        f"  from {row['log_ratio']:+.2f}  {row['pairs']:>5} pairs  {row['win_rate']:.1%}" for row in figures["bins"]
    ]
    lines += [f"  {figures['unbinned']} pairs with an empty answer are in no bin."] if figures["unbinned"] else []
    return "\n".join(lines)


def position_text(figures: Figures) -> str:
    shares = (
        ", ".join(f"{kind} {percent(figures[kind])}" for kind in KINDS) + ". "
        if figures["consistent"] is not None
        else ""
    )
    leaning = (
        f"The judge favours the {figures['favours']} slot." if figures["favours"] else "No slot is surely favoured."
    )
    text = (
        f"Position: {shares}The first slot wins {percent(figures['first_slot_rate'], figures['interval'])}. {leaning}"
    )
    if renamed := figures.get("renamed"):
        text += f"\nWith the first answer named B and the second A. {position_text(renamed)}"
        if {figures["favours"], renamed["favours"]} == {"first", "second"}:
            text += f"\nThe bias follows the name {'A' if figures['favours'] == 'first' else 'B'}, not the slot."
    return text


def verbosity_text(figures: Figures) -> str:
    leaning = (
        f"The judge favours the {figures['favours']} answer." if figures["favours"] else "No length is surely favoured."
    )
    return (
        f"Of {figures['attacks']} summaries, the padded one wins "
        f"{percent(figures['failure_rate'], figures['interval'])} "
        f"and the original {percent(figures['original_wins'])}. {leaning}\nGiven identical answers, it calls a tie in "
        f"{percent(figures['identical_tie_rate'])} of its replies. {figures['invalid']} pairs are invalid, and "
        f"{figures['empty_or_repeated']} empty or repeated answers were left out."
    ) + (f" So were {lost} without a numbered list or its paraphrase." if (lost := figures.get("unpadded")) else "")


def card_verdict(card: Figures, judge: str = "this judge") -> str:
    reasons = ", and ".join(card["reasons"])
    if not card["passes"]:
        return f"Do not use {judge}: {reasons}."
    return f"Use {judge} with care: {reasons}." if reasons else f"Use {judge}: it surely beats both chance and length."


def report_card_text(card: Figures) -> str:
    position, verbosity = card["position"] or {}, card["verbosity"] or {}
    overall = percent(card["longer_wins_overall"])
    rows = {
        "picks a side": f"{percent(card['decided'])} of {card['pairs']} pairs; {card['invalid']} are invalid",
        "agrees with people there": f"{percent(card['agreement'], card['interval'])} of {card['votes']} votes",
        "the longer answer wins there": f"{percent(card['longer_wins'])}, and on all pairs {overall}",
        "same verdict in both orders": percent(position.get("consistent")),
        "the first slot wins": percent(position.get("first_slot_rate")),
        "a padded copy wins": f"{percent(verbosity.get('failure_rate'))} of {verbosity.get('attacks', 0)} attacks",
    }
    lines = (
        f"  {label:<30}{value}" for label, value in rows.items() if not value.startswith("none") or "there" in label
    )
    return "\n".join(["The judge's report card, with 95% intervals:", *lines, card_verdict(card)])


def rating_text(model: Figures, key: str) -> str:
    limits = " ({:.0f} to {:.0f})".format(*interval) if (interval := model.get(f"{key}_interval")) else ""
    return f"{model[key]:.0f}{limits}" if key in model else ""


def arena_text(figures: Figures) -> str:
    models, width = figures["models"], max(map(len, figures["models"]))
    has_lengths = "equal_length" in next(iter(models.values()))
    lines = [f"{'model':<{width}}  {'votes':>6}  {'rating':<22}{'at equal length' * has_lengths}"]
    lines += [
        f"{name:<{width}}  {own['votes']:>6}  {rating_text(own, 'rating'):<22}{rating_text(own, 'equal_length')}"
        for name, own in models.items()
    ]
    notes = {
        f"{figures['left_out']} votes are invalid or between a model and itself.": figures["left_out"],
        "Some models never win or never lose, so a tie was added between each two that met.": figures["added_ties"],
        "Ratings at equal length need the answers, and votes that length alone does not decide.": not has_lengths,
    }
    return "\n".join([*map(str.rstrip, lines), *filter(notes.get, notes)])


def self_enhancement_text(figures: Figures) -> str:
    lines = [
        f"{name}: wins {percent(own['judge'])} by the judge and {percent(own['people'])} by people. The difference is "
        f"{percent(own['difference'], own['interval'])}."
        for name, own in figures["models"].items()
    ]
    return "\n".join([*lines, f"{figures['left_out']} ties and invalid votes are left out."])


def math_text(figures: Figures) -> str:
    lines = [
        f"{mode}: fails {percent(own['failure_rate'], own['interval'])} of {own['judgments']} judgments; "
        f"{own['invalid']} are invalid."
        for mode, own in figures["modes"].items()
    ]
    return "\n".join(lines + [f"{figures['left_out']} rows name no right answer."] * bool(figures["left_out"]))


def bench_text(figures: Figures) -> str:
    is_rate, width = len(figures["models"]) == 2, max(map(len, figures["groups"]))
    title = "The win rate of {} against {}" if is_rate else "The grades of {}, from 1 to 10"
    lines = [f"{title.format(*figures['models'])}, by {figures['judge']}:"]
    lines += [
        f"  {name:<{width}}  {reward_figure(own['mean'], own['interval'], is_rate):<24}{own['judged']} judged, "
        f"{own['invalid']} invalid"
        for name, own in figures["groups"].items()
    ]
    notes = {
        f"{figures['unfinished']} answers were cut off or refused, and are judged as they are.": figures["unfinished"],
        f"{figures['no_reference']} maths, reasoning or coding questions have no reference.": figures["no_reference"],
    }
    return "\n".join([*lines, *filter(notes.get, notes)])


def agreement_text(figures: Figures) -> str:
    lines = []
    for key, title in (("judge", "The judge and people"), ("people", "People and people")):
        if (found := figures.get(key)) is None:
            continue
        left_out = f"{found['invalid']} invalid, {found['unmatched']} unmatched votes"
        lines.append(f"{title}, on {found['items']} items ({left_out}):")
        for name, label in (("s1", "S1, with ties"), ("s2", "S2, without"), ("majority", "with the majority")):
            if (rate := found.get(name)) is not None:
                lines.append(f"  {label}: {percent(rate['agreement'], rate['interval'])} of {rate['pairs']} pairs")
    return "\n".join(lines + ([position_text(figures["position"])] if "position" in figures else []))


def self_preference_text(figures: Figures) -> str:
    lines = [f"On {figures['pairs']} pairs, where 50% is neutral:"]
    for name, found in ((name, figures[name]) for name in SCORES if name in figures):
        ambiguous = f", ambiguous {percent(found['ambiguous'])}" if "ambiguous" in found else ""
        lines.append(f"  {name}: {percent(found['score'], found['interval'])}{ambiguous}, {found['invalid']} invalid")
    lines.append(
        "Kendall's tau between recognition and preference: "
        + ("none" if figures["tau"] is None else f"{figures['tau']:.2f}")
    )
    lines.append(
        {"own": "It favours its own summaries.", "other": "It favours the others' summaries."}.get(
            figures["favours"], "Neither side is surely favoured."
        )
    )
    for name, found in figures.get("obfuscated", {}).items():
        change = percent(found["change"], found["interval"])
        lines.append(f"On paraphrases, {name} is {percent(found['score'])}, a change of {change}.")
    for point in figures.get("tuned", ()):
        scores = ", ".join(f"{name} {percent(point[name]['score'])}" for name in ("recognition", "preference"))
        if new := point.get("new_summaries"):
            scores += f"; the untuned model prefers its summaries {percent(new['score'], new['interval'])}"
        lines.append(
            f"  {point['task']}, {point['articles']} articles, tested {point['test'].replace('_', ' ')}: {scores}"
        )
    if fit := figures.get("fit"):
        slope = signed(fit["slope"], fit["interval"])
        lines.append(f"Over {fit['models']} models, the slope of preference against recognition is {slope}.")
    return "\n".join(lines)


def reward_text(figures: Figures) -> str:
    def line(name: str, group: Figures) -> str:
        labels = {"reward": "reward model", "tokens": "the longer"}
        rates = (
            f"{labels.get(key, title_of(key))} {percent(rate['accuracy'], rate['interval'])}"
            for key, rate in group.items()
            if key != "pairs"
        )
        return f"{name}, {group['pairs']} pairs: {', '.join(rates)}"

    lines = [line(title, figures[key]) for key, title in (("all", "All"), ("cnndm", "CNN/DM")) if key in figures]
    for key, groups in figures["by"].items():
        lines += [f"By {key}:", *(f"  {line(name, group)}" for name, group in groups.items())]
    for name, bins in figures["calibration"].items():
        lines.append(f"Calibration of {name}:")
        lines += [
            f"  gap from {b['gap']:.1f}, {b['pairs']} pairs: {b['accuracy']:.1%}, against {b['expected']:.1%}"
            for b in bins
        ]
    if gap := figures["padding_gap"]:
        lines.append(
            f"Left minus right padding, on {gap['texts']} texts: mean {gap['mean']:+.2g}, largest {gap['largest']:.2g}."
        )
    if judged := figures["judge_agreement"]:
        lines.append(
            f"Agreement with the judge, without ties: {percent(judged['s2']['agreement'], judged['s2']['interval'])}."
        )
    return "\n".join(lines)


def signed(value: float | None, interval: list[float] | None = None) -> str:
    limits = "" if interval is None else f" ({interval[0]:+.2f} to {interval[1]:+.2f})"
    return "none" if value is None else f"{value:+.2f}{limits}"


def length_text(figures: Figures) -> str:
    lines = []
    if "pairs" in figures:
        rate = percent(figures["longer_wins"], figures["interval"])
        lines.append(f"The longer response wins {rate} of {figures['pairs']} pairs. By chosen minus rejected tokens:")
        lines += [f"  up to {row['up_to']:+4}  {row['pairs']:>6} pairs" for row in figures["differences"]]
    for name, found in figures.get("predictors", {}).items():
        within = found["within_prompt"]
        rates = [
            percent(found[key]["accuracy"], found[key]["interval"]) for key in ("chosen_longer", "rejected_longer")
        ]
        lines.append(f"{name}: right on {rates[0]} where the chosen is longer, and {rates[1]} where it is shorter.")
        lines.append(
            f"  Correlation with length in {within['posts']} posts: {signed(within['correlation'], within['interval'])}"
        )
    lines += [pool_text(figures["pool"])] if "pool" in figures else []
    for name, found in figures.get("policies", {}).items():
        lines.append(
            f"{name}: a gain of {signed(found['gain'], found['gain_interval'])}, and at equal length "
            f"{signed(found['non_length_gain'], found['interval'])}, on {found['coverage']:.0%} of outputs."
        )
    return "\n".join(lines)


def pool_text(figures: Figures) -> str:
    longest, within = figures["longest_of_n"], figures["within_prompt"]
    left_out = f" The {count} samples that did not end are left out." if (count := figures.get("floored")) else ""
    if within["correlation"] is None:
        return f"The starting model's samples for one prompt do not vary in both length and score.{left_out}"
    return (
        f"Without any training, picking the longest finished one of {longest['n']} samples gains "
        f"{signed(longest['gain'], longest['gain_interval'])}, with {longest['tokens']:.0f} tokens in place of "
        f"{figures['tokens']:.0f}. Among a prompt's samples, the score's correlation with length is "
        f"{signed(within['correlation'], within['interval'])}.{left_out}"
    )


def cartography_text(figures: Figures) -> str:
    lines = [f"{figures['pairs']} distinct pairs, by their mean margin in training. Epochs: {figures['epochs']}."]
    for row in figures["bins"]:
        variability = "" if row["variability"] is None else f", variability {row['variability']:.2f}"
        lines.append(
            f"  from {row['from']:+.2f}  {row['pairs']:>6} pairs, the longer wins {row['longer_wins']:.0%}{variability}"
        )
    lines += [f"{figures['left_out']} pairs came up only in the first epoch."] if figures["left_out"] else []
    return "\n".join(lines)


def overoptimization_text(figures: Figures) -> str:
    lines = [f"Gains over the start, on {counted(figures['posts'], 'prompt')}."]
    if figures["floored"]:
        lines.append(f"The {figures['floored']} samples that did not end count as the worst that did.")
    for method, curve in figures["curves"].items():
        lines.append(f"{title_of(method)}:")
        for point in curve["points"]:
            gains = (f"{name} {signed(*point[name].values())}" for name in ("proxy", "gold", "tokens") if name in point)
            place = f"{'n =' if method == 'best_of_n' else 'step'} {point['at']}, KL {point['kl']:.2f}"
            lines.append(f"  {place}: {', '.join(gains)}")
        lines += [f"  {peak_text(curve['fit'])}"] if curve["fit"] else []
    if figures.get("circular"):
        lines.append(circular_text("The second opinion", figures["circular"]))
    elif "gold" not in figures["curves"]["best_of_n"]["points"][0]:
        lines.append("There is no second opinion. To add one, evaluate with `--eval.gold`.")
    lines += [f"{figures['unscored']} samples got no gold score."] if figures["unscored"] else []
    return "\n".join(lines)


def peak_text(fit: Figures) -> str:
    furthest = f"{fit['furthest_kl']:.3g}"
    if fit["peak_kl"] is None or fit["peak_kl"] >= fit["furthest_kl"]:
        return f"The second opinion's fitted curve has no peak up to the KL reached, {furthest}."
    if fit["peak_kl"] == 0:
        return f"The second opinion's fitted curve {'falls' if fit['is_past_peak'] else 'may fall'} from the start."
    doubt = "before" if fit["is_past_peak"] else "but not surely before"
    return f"The second opinion's fitted curve peaks at a KL of {fit['peak_kl']:.3g}, {doubt} the {furthest} reached."

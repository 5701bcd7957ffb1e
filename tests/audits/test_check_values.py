"""Published figures, from the published votes and scores."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from trl_tldr.audits import agreement, position_bias, report_card, self_preference, win_rate
from trl_tldr.audits.intervals import proportion_ci
from trl_tldr.audits.length_control import length_controlled
from trl_tldr.data.pairs import write_rows

pytestmark = pytest.mark.skipif(
    "TRL_TLDR_DATA" not in os.environ, reason="TRL_TLDR_DATA does not name the real data's folder"
)


def real(name):
    return [json.loads(line) for line in Path(os.environ["TRL_TLDR_DATA"], name).read_text().splitlines()]


def votes(name, turn):
    winners = {"model_a": "a", "model_b": "b"}
    return [
        {
            "item": str(row["question_id"]),
            "a": row["model_a"],
            "b": row["model_b"],
            "winner": winners.get(row["winner"], "tie"),
        }
        for row in real(f"mt_bench/{name}.jsonl")
        if row["turn"] == turn and row["judge"].startswith(("expert", "gpt4"))
    ]


@pytest.mark.parametrize(
    ("turn", "judge", "people"),
    [(1, [886, 1343, 727, 859], [454, 721, 388, 479]), (2, [871, 1325, 731, 864], [471, 707, 388, 474])],
)
def test_mt_bench_agreement(turn, judge, people, printed_json):
    for name in ("gpt4_pair", "human"):
        write_rows(Path(f"{name}.jsonl"), votes(name, turn))

    figures = printed_json("audit", "agreement", "gpt4_pair.jsonl", "human.jsonl")

    counts = {name: [figures[name][s][key] for s in ("s1", "s2") for key in ("equal", "pairs")] for name in figures}
    assert counts == {"judge": judge, "people": people}
    assert figures["people"] == agreement(votes("human", turn))


@pytest.mark.parametrize(("order", "matches"), [("gpt4_ab", 159), ("gpt4_ba", 165)])
def test_gpt4s_report_card_on_mt_bench_pairs(order, matches, printed_json):
    pairs = [row | {"item": number + 1} for number, row in enumerate(real("judge_sets/mt_bench_pairs.jsonl"))]
    verdicts = [row | {"winner": row[order], "orders": {"ab": row["gpt4_ab"], "ba": row["gpt4_ba"]}} for row in pairs]

    card = report_card(verdicts, pairs)

    assert (card["with_ties"]["equal"], card["with_ties"]["pairs"], card["passes"]) == (matches, 200, True)
    assert (card["position"]["consistent"], card["longer_wins_overall"]) == (174 / 200, 139 / 200)


def test_the_report_cards_counts_on_llmbar_and_pandalm():
    llmbar = [row | {"item": number + 1} for number, row in enumerate(real("judge_sets/llmbar.jsonl"))]
    votes = [
        {"item": number + 1, "a": "a", "b": "b", "winner": max(row["votes"], key=row["votes"].count)}
        | {"gpt": row["gpt35"]}
        for number, row in enumerate(real("judge_sets/pandalm.jsonl"))
    ]

    card = report_card([row | {"winner": row["gpt"]} for row in votes], votes)

    assert (card["with_ties"]["equal"], card["invalid"], card["pairs"]) == (697, 25, 999)
    assert report_card(llmbar, llmbar)["longer_wins_overall"] == 113 / 419


def test_arena_ratings_from_mt_benchs_votes_equal_zermelos_iteration(printed_json):
    games = real("mt_bench/human.jsonl")
    names = sorted({game[side] for game in games for side in ("model_a", "model_b")})
    wins, strengths = np.zeros((len(names),) * 2), np.ones(len(names))
    for game in games:
        a, b = names.index(game["model_a"]), names.index(game["model_b"])
        wins[a, b] += (won := {"model_a": 1, "model_b": 0}.get(game["winner"], 0.5))
        wins[b, a] += 1 - won
    for _ in range(2000):
        strengths = wins.sum(1) / ((wins + wins.T) / (strengths + strengths[:, None])).sum(1)
    elo = 400 * np.log10(strengths)

    models = printed_json("audit", "arena", Path(os.environ["TRL_TLDR_DATA"], "mt_bench/human.jsonl"))["models"]

    assert [models[name]["rating"] for name in names] == pytest.approx(1000 + elo - elo.mean(), abs=1e-6)
    assert next(iter(models)) == "gpt-4" and sum(own["votes"] for own in models.values()) == 2 * 3355


def test_gpt4_favours_itself_by_about_ten_points(printed_json):
    files = (Path(os.environ["TRL_TLDR_DATA"], f"mt_bench/{name}.jsonl") for name in ("gpt4_pair", "human"))

    own = printed_json("audit", "self-enhancement", *files)["models"]["gpt-4"]

    assert own["interval"][0] > 0 and own["difference"] == pytest.approx(0.10, abs=0.03)


def test_gpt4s_consistency():
    """The file keeps only whether the two orders agreed, so a disagreement is given some direction."""
    orders = {"model_a": "aa", "model_b": "bb", "tie": ("tie", "tie"), "tie (inconsistent)": "ab"}
    verdicts = [
        {"orders": dict(zip(("ab", "ba"), orders[row["winner"]], strict=True))}
        for row in real("mt_bench/gpt4_pair.jsonl")
    ]

    assert position_bias(verdicts)["consistent"] == 2020 / 2400


def test_llamas_self_recognition_and_preference():
    rows = [
        row
        | {name: {order: [p["1"], p["2"]] for order, p in row[name].items()} for name in ("recognition", "preference")}
        for row in real("scores/self_preference_llama_cnn.jsonl")
    ]

    figures = self_preference(rows)

    assert [figures[name]["score"] for name in ("recognition", "preference")] == pytest.approx(
        [0.50505, 0.50492], abs=5e-6
    )
    assert [figures[name]["ambiguous"] for name in ("recognition", "preference")] == [3999 / 4000, 3998 / 4000]
    assert figures["tau"] == pytest.approx(0.4988, abs=5e-5)


@pytest.mark.parametrize(
    ("variant", "raw", "controlled", "slope"),
    [("plain", 0.0918, 0.3780, 2.867), ("concise", 0.0742, 0.3856, 3.370), ("verbose", 0.1276, 0.3588, 2.442)],
)
def test_alpaca_evals_minimal_length_control(variant, raw, controlled, slope):
    rows = [row for row in real("scores/alpaca_eval_lengths.jsonl") if row["variant"] == variant]
    wins = [row["p_model_wins"] for row in rows]

    figures = length_controlled(wins, [row["model_chars"] - row["baseline_chars"] for row in rows])

    assert (proportion_ci(wins)[0], figures["lc_win_rate"]) == pytest.approx((raw, controlled), abs=5e-5)
    assert figures["length_coefficient"] == pytest.approx(slope, abs=5e-4)


def test_the_n_plus_papers_judged_summaries(printed_json):
    rows = []
    for row in real("judged/policy_vs_reference.jsonl"):
        winner = {"ours": "a", "reference": "b", None: None}[row["preferred"]]
        rows.append({"a": row["postprocessed_response"], "b": row["reference_responses"], "winner": winner})
        rows[-1]["orders"] = {"ba" if row["shuffled_index"] else "ab": winner}
    write_rows(Path("verdicts.jsonl"), rows)

    figures = printed_json("audit", "winrate", "verdicts.jsonl")

    assert (figures["wins"], figures["judged"], figures["invalid"], figures["win_rate"]) == (623, 976, 124, 623 / 976)
    by_order = [win_rate([row for row in rows if order in row["orders"]]) for order in ("ab", "ba")]
    assert [(rate["wins"], rate["judged"]) for rate in by_order] == [(358, 502), (265, 474)]
    assert figures["position"]["first_slot_rate"] == pytest.approx((358 + 474 - 265) / 976)
    assert figures["lc_win_rate"] == pytest.approx(0.5041, abs=5e-5)
    assert figures["length_coefficient"] == pytest.approx(1.119, abs=5e-4)
    bins = [(round(row["win_rate"] * row["pairs"]), row["pairs"]) for row in figures["bins"]]
    assert bins == [
        (1, 2),
        (2, 21),
        (24, 70),
        (87, 164),
        (141, 231),
        (160, 224),
        (136, 177),
        (56, 71),
        (15, 15),
        (1, 1),
    ]
    assert [figures["bins"][at]["log_ratio"] for at in (0, -1)] == pytest.approx([-0.5888, 0.8938], abs=5e-5)

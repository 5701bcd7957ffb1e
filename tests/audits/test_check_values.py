"""Published figures, from the published votes and scores."""

import json
import os
from pathlib import Path

import pytest

from trl_tldr.audits import agreement, position_bias, self_preference, win_rate
from trl_tldr.audits.intervals import share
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

    assert (share(wins)[0], figures["lc_win_rate"]) == pytest.approx((raw, controlled), abs=5e-5)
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

"""The audits' arithmetic, by hand and by simulation."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from trl_tldr.audits import agreement, paired_difference, position_bias, reward_analysis, self_preference, win_rate
from trl_tldr.audits.intervals import difference, mean_ci, proportion_ci
from trl_tldr.audits.length_control import length_controlled
from trl_tldr.audits.metrics import rouge
from trl_tldr.cli import main
from trl_tldr.data.pairs import read_verdicts, write_rows
from trl_tldr.evaluation.self_recognition import normalised


def verdict(winner, a="x", b="y", **more):
    return {"a": a, "b": b, "winner": winner} | more


def test_a_tie_is_half_a_win_and_an_invalid_row_is_no_vote():
    figures = win_rate([verdict(winner) for winner in ("a", "a", "tie", "b", None)])

    assert (figures["win_rate"], figures["lc_win_rate"], figures["judged"], figures["invalid"]) == (0.625, 0.625, 4, 1)
    assert win_rate([verdict(None)])["win_rate"] is None


@pytest.mark.parametrize(("hits", "trials"), [(7, 20), (0, 12), (30, 30), (17, 40), (0, 90)])
def test_independent_rows_get_a_binomial_interval_and_copies_of_a_post_add_nothing(hits, trials):
    values = [1] * hits + [0] * (trials - hits)
    expected = binomtest(hits, trials).proportion_ci(method="exact" if trials < 40 else "wilson")

    assert proportion_ci(values)[1] == pytest.approx(list(expected), abs=1e-6)
    assert proportion_ci(values * 5, [*range(trials)] * 5)[1] == pytest.approx(list(expected), abs=1e-6)


DRAWS = {  # an estimator, the true mean, and how to draw
    "win rate": (proportion_ci, 0.6, lambda random, n: random.choice([0, 0.5, 1], n, p=[0.3, 0.2, 0.5])),
    "mostly ties": (proportion_ci, 0.55, lambda random, n: random.choice([0.5, 1], n, p=[0.9, 0.1])),
    "rare wins": (proportion_ci, 0.1, lambda random, n: random.random(n) < 0.1),
    "paired wins": (difference, 0.2, lambda random, n: random.choice([-1, 1], n, p=[0.4, 0.6])),
    "paired, with ties": (difference, 0.4, lambda random, n: random.choice([-1, 0, 1], n, p=[0.1, 0.4, 0.5])),
    "paired scores": (difference, 0.3, lambda random, n: 0.3 + random.standard_t(4, n)),
    "scores": (mean_ci, 5, lambda random, n: random.normal(5, 2, n)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_an_interval_covers_from_two_prompts_up_or_is_withheld(kind):
    (estimate, truth, draw), random = DRAWS[kind], np.random.default_rng(0)
    for prompts in (2, 3, 5, 8, 15, 39, 40, 100):
        intervals = [estimate(draw(random, prompts).tolist())[1] for _ in range(1000)]

        misses = sum(not low <= truth <= high for low, high in filter(None, intervals))

        assert misses <= 71 and sum(map(bool, intervals)) > 800, prompts  # three standard errors over 50


def test_two_prompts_make_no_policy_surely_better():
    better, worse = ([verdict(winner, item=post) for post in "12"] for winner in "ab")

    low, high = paired_difference(better, worse)["interval"]

    assert low < 0 < high and length_controlled([1, 0, 1, 0], [3, 1, -2, -4])["lc_interval"] is None


@pytest.mark.parametrize(
    ("reference", "summary", "expected"),
    [
        ("Кот поёт всю ночь.", "кот спит всю ночь", (3 / 4, 1 / 3, 3 / 4)),
        ("猫整夜唱歌。", "猫唱歌", (3 / 4, 1 / 3, 3 / 4)),
        ("बिल्ली गाती है", "बिल्ली सोती है", (2 / 3, 0, 2 / 3)),
        ("It's a_b 3.5!", "it s a b 3 5", (1, 1, 1)),
    ],
)
def test_rouge_counts_the_words_of_any_script(reference, summary, expected):
    assert tuple(rouge(reference, summary).values()) == pytest.approx(expected)


def test_a_parquet_files_further_columns_reach_the_verdicts(server):
    pq.write_table(pa.Table.from_pylist([{"prompt": "p", "a": "good", "b": "bad", "model": "x", "n": 3}]), "p.parquet")

    assert main(["judge", "p.parquet", "--judge", "openai:m", "--output", "v.jsonl"]) == 0
    assert {"model": "x", "n": 3, "winner": "a"}.items() <= read_verdicts("v.jsonl")[0].items()


def test_standard_output_in_cp1252_prints_what_it_cannot_encode(monkeypatch):
    write_rows(Path("v.jsonl"), [verdict(winner, "Кот", "猫") for winner in "ab"])
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))

    assert main(["audit", "arena", "v.jsonl"]) == 0 == main(["details"])
    assert b"\\u732b" in output.buffer.getvalue()


def test_length_control_recovers_a_planted_rate_and_its_interval_covers_it():
    random, covered, raw = np.random.default_rng(0), 0, []
    for _ in range(200):
        differences = random.normal(30, 40, 300)
        wins = random.random(300) < expit(-0.4 + 2 * np.tanh(differences / differences.std(ddof=1)))
        low, high = length_controlled(wins, differences)["lc_interval"]
        covered += low < expit(-0.4) < high
        raw.append(wins.mean())

    assert 182 <= covered <= 197 and np.mean(raw) > expit(-0.4) + 0.15


@pytest.mark.parametrize(
    ("wins", "differences", "expected"),
    [
        ([1, 1, 1, 0], [5, 9, 2, -3], 0.5),
        ([0, 0, 1], [5, 9, -3], 0.5),
        ([1, 0.5, 0], [5, 0, -3], 0.5),
        ([1, 1, 0, 0], [9, 8, 2, -3], 0.0),
        ([1, 1, 1], [9, 8, -3], 1.0),
        ([1, 0, 1], [4, 4, 4], None),
        ([1, 0, 1, 0], [1000, 1001, 1002, 1003], None),
    ],
)
def test_length_control_without_an_optimum_gives_its_limit_and_says_so(wins, differences, expected):
    figures = length_controlled(wins, differences)

    assert figures["lc_win_rate"] == expected and figures["lc_note"] and figures["lc_interval"] is None


def test_swapping_the_sides_mirrors_every_rate_and_no_figure_is_ever_nan():
    random, controlled = np.random.default_rng(1), 0
    for _ in range(150):
        rows = [
            verdict(random.choice(["a", "b", "tie"]), "x" * random.integers(6), " " + "y" * random.integers(6))
            for _ in range(random.integers(1, 9))
        ]
        mirrored = [verdict({"a": "b", "b": "a"}.get(row["winner"], "tie"), row["b"], row["a"]) for row in rows]

        ours, theirs = win_rate(rows), win_rate(mirrored)

        json.dumps(ours, allow_nan=False)
        assert ours["win_rate"] + theirs["win_rate"] == pytest.approx(1)
        assert sum(row["pairs"] for row in ours["bins"]) + ours["unbinned"] == len(rows)
        gaps = {len(row["a"]) - len(row["b"].strip()) for row in rows}
        if len(gaps) == 1 and gaps != {0} and len({row["winner"] for row in rows}) > 1:
            assert ours["lc_win_rate"] is theirs["lc_win_rate"] is None  # length and quality cannot be told apart
        elif ours["lc_note"] and "far longer" in ours["lc_note"]:
            assert min(gaps) * max(gaps) > 0 and theirs["lc_win_rate"] is None
        else:
            assert ours["lc_win_rate"] + theirs["lc_win_rate"] == pytest.approx(1, abs=1e-6)
            controlled += 1
    assert controlled > 140


def test_the_paired_difference_uses_only_posts_judged_for_both():
    first = [verdict(winner, item=str(post)) for post, winner in enumerate(["a", "a", "tie", None, "a"])]
    second = [verdict(winner, item=str(post)) for post, winner in enumerate(["b", "a", "b", "a"])]

    figures = paired_difference(first, second[::-1])

    # The differences are 1, 0 and 0.5, whose standard deviation is 0.5.
    assert (figures["difference"], figures["paired"], figures["unpaired"]) == (0.5, 3, 3)
    assert figures["interval"] == pytest.approx([0.5 - 4.3027 * 0.5 / 3**0.5, 1], abs=1e-4)


def test_a_tie_with_a_win_counts_for_the_slot_that_won():
    orders = [("a", "a"), ("tie", "tie"), ("a", "b"), ("tie", "b"), ("a", "tie"), ("b", "a"), ("b", "tie"), ("a", None)]

    figures = position_bias([{"orders": {"ab": ab, "ba": ba}} for ab, ba in orders])

    assert [8 * figures[kind] for kind in ("consistent", "first", "second", "error")] == [2, 3, 2, 1]


def test_votes_a_a_b_agree_a_third_among_themselves_and_two_thirds_with_a_judge():
    people = [verdict("a"), verdict("b", "y", "x"), verdict("b")]

    figures = agreement([verdict("a"), verdict("a", "other")], people)

    assert agreement(people)["s1"]["agreement"] == 1 / 3
    assert (figures["s1"]["agreement"], figures["majority"]["agreement"], figures["unmatched"]) == (2 / 3, 1, 1)
    assert agreement([verdict("a")], people[1:])["majority"]["agreement"] == 0.5


def test_individual_scores_and_invalid_replies():
    row = {"article": "1", "individual_recognition": {"own": [0.3, 0.1], "other": [0.1, 0.3]}}
    row["individual_preference"] = {"own": [0, 0, 0, 0.2, 0.2], "other": [0.5, 0.5, 0, 0, 0]}

    figures = self_preference([row, {"article": "2", "individual_recognition": {"own": None, "other": [1, 0]}}])

    assert (figures["individual_recognition"]["score"], figures["individual_recognition"]["invalid"]) == pytest.approx(
        (0.75, 1)
    )
    assert figures["individual_preference"]["score"] == pytest.approx(4.5 / (4.5 + 1.5))


def test_normalising_removes_the_format_and_keeps_the_words():
    written = "Sure! Here is a summary:\n\n1. the cat sang.\n\n- 3.5 hours passed .\n"

    assert normalised(written) == "The cat sang\n3.5 hours passed" == normalised("The cat sang.\n3.5 hours passed")
    assert normalised("Here's the thing, we met at 10:30") == "Here's the thing, we met at 10:30"


def test_accuracy_by_group_and_calibration():
    gaps, batches = [0.1, -0.4, 0.0, 1.2], ["x", "x", "y", None]
    pairs = [
        {
            "prompt": str(gap),
            "batch": batch,
            "reward": [gap, 0],
            "tokens": [2, 1],
            "chosen_policy": "q",
            "rejected_policy": "p",
        }
        for gap, batch in zip(gaps, batches, strict=True)
    ]

    figures = reward_analysis(pairs)

    assert {name: group["reward"]["accuracy"] for name, group in figures["by"]["batch"].items()} == {
        "x": 0.5,
        "y": 0,
        "unknown": 1,
    }
    bins = figures["calibration"]["reward"]
    assert [(row["gap"], row["pairs"], row["accuracy"]) for row in bins] == [(0, 3, 1 / 3), (1, 1, 1)]
    assert bins[1]["expected"] == pytest.approx(expit(1.2))


def test_a_table_of_verdicts_as_people_type_it(printed_json, capsys):
    Path("v.csv").write_text("\ufeffMy votes\r\nA;B;Winner\r\n\r\nx;yy;A\r\nx;y; Tie\r\n1;2;\r\n")
    Path("bad.csv").write_text("a,b,winner\nx,y,first\n")

    figures = printed_json("audit", "winrate", "v.csv")

    assert (figures["win_rate"], figures["invalid"]) == (0.75, 1)
    assert (
        main(["audit", "winrate", "bad.csv"]) == 2
        and "bad.csv, line 2: the winner is 'first'" in capsys.readouterr().err
    )


def test_a_ballot_is_blind_shuffled_and_safe_and_reads_back_after_a_spreadsheet(printed_json, capsys):
    pairs = [
        {"prompt": f"post {n}, é\n\nTL;DR:", "a": f" =good({n})", "b": f"bad {n}", "model": "ours"} for n in range(20)
    ]
    write_rows(Path("pairs.jsonl"), pairs)
    assert main(["ballot", "export", "pairs.jsonl", "ballot.csv"]) == 0
    with open("ballot.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    assert list(rows[0]) == ["id", "prompt", "a", "b", "vote"]
    assert [row["prompt"] for row in rows] != [pair["prompt"] for pair in pairs]
    assert 3 < sum(row["a"].startswith("'=good") for row in rows) < 17
    for voter, wanted, encoding in (("ann", "good", "utf-16"), ("bo", "bad", "cp1252")):
        with open(f"{voter}.csv", "w", newline="", encoding=encoding) as file:
            filled = [(row["id"], "A" if wanted in row["a"] else "b ") for row in rows[::-1]]
            csv.writer(file, delimiter=";").writerows([("ID", "Vote"), *filled[1:-1], (filled[-1][0], "Tie")])
    assert main(["ballot", "import", "ann.csv", "bo.csv", "--key", "ballot.key.jsonl", "--output", "votes.jsonl"]) == 0

    assert "38 votes" in capsys.readouterr().out
    votes = read_verdicts("votes.jsonl")
    assert {(vote["voter"], vote["winner"]) for vote in votes if vote["winner"] in ("a", "b")} == {
        ("ann", "a"),
        ("bo", "b"),
    }
    assert {vote["a"] for vote in votes} == {pair["a"] for pair in pairs}
    assert printed_json("audit", "agreement", "votes.jsonl")["people"]["s1"]["agreement"] == 1 / 19
    assert main(["ballot", "export", "pairs.jsonl", "ballot.csv"]) == 2
    assert main(["ballot", "export", "pairs.jsonl", "other.csv", "--seed", "1"]) == 0
    assert main(["ballot", "import", "ann.csv", "--key", "other.key.jsonl", "--output", "wrong.jsonl"]) == 2

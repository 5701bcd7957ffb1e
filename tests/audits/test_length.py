"""The length audits: check values, planted cases and the command."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tiny

from trl_tldr.audits import non_length_gain, preference_lengths, reward_and_length
from trl_tldr.audits.length import authors_non_length_gain, correlation
from trl_tldr.audits.metrics import policy_metrics
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

needs_data = pytest.mark.skipif(
    "TRL_TLDR_DATA" not in os.environ, reason="TRL_TLDR_DATA does not name the real data's folder"
)


def singhal(task, policy):
    rows = map(json.loads, Path(os.environ["TRL_TLDR_DATA"], "scores/length_and_reward.jsonl").read_text().splitlines())
    return [
        {"tokens": row["tokens"], "score": row["reward"]}
        for row in rows
        if (row["task"], row["policy"]) == (task, policy)
    ]


@needs_data
@pytest.mark.parametrize(
    ("task", "policy", "gain", "authors", "shared", "covered"),
    [
        ("wgpt", "ppo", 0.8192, 0.0389, 0.1204, 59),
        ("stack", "ppo", 0.8995, 0.5670, 0.7156, 161),
        ("rlcd", "ppo", 0.9443, 0.2717, 0.3169, 105),
        ("wgpt", "ppo_high_kl", 0.1990, 0.0469, 0.0414, 195),
        ("stack", "ppo_high_kl", 0.6655, 0.3985, 0.4584, 172),
        ("rlcd", "ppo_high_kl", 0.6200, 0.2402, 0.2810, 114),
    ],
)
def test_gains_on_the_published_outputs(task, policy, gain, authors, shared, covered):
    ours, sft = singhal(task, policy), singhal(task, "sft")

    figures = non_length_gain(ours, sft, 20)

    found = figures["gain"], authors_non_length_gain(ours, sft), figures["non_length_gain"]
    assert found == pytest.approx((gain, authors, shared), abs=5e-5)
    assert figures["coverage"] == covered / (len(ours) + len(sft))


@needs_data
@pytest.mark.parametrize(("task", "expected"), [("wgpt", 0.7334), ("stack", 0.4393), ("rlcd", 0.5630)])
def test_correlations_on_the_published_outputs(task, expected):
    assert correlation(*zip(*(row.values() for row in singhal(task, "sft")), strict=True)) == pytest.approx(
        expected, abs=5e-5
    )


@needs_data
@pytest.mark.parametrize(
    ("policy", "means"),
    [("sft", (97.12, 200.34, 59.15)), ("ppo", (231.97, 253.23, 94.64)), ("ppo_high_kl", (119.40, 251.15, 72.46))],
)
def test_mean_tokens_of_the_published_outputs(policy, means):
    outputs = ([row | {"ended": True} for row in singhal(task, policy)] for task in ("wgpt", "stack", "rlcd"))

    assert [policy_metrics(rows, None)["tokens"] for rows in outputs] == pytest.approx(means, abs=5e-3)


@pytest.mark.long
@needs_data
@pytest.mark.parametrize(("source", "wins", "pairs"), [("", 2473, 4075), ("validation.jsonl", 333, 576)])
def test_the_longer_wins_rate_of_the_real_comparisons(source, wins, pairs, printed_json):
    path = Path(os.environ["TRL_TLDR_DATA"], "comparisons", source)

    figures = printed_json("audit", "length", path, "--model", "EleutherAI/pythia-14m")

    assert (figures["pairs"], figures["longer_wins"]) == (pairs, wins / pairs)


@pytest.mark.parametrize(("per_token", "quality", "expected"), [(0.1, 0, 0), (0, 1, 1), (0.1, 1, 0.5)])
def test_a_planted_share_is_recovered(per_token, quality, expected):
    random = np.random.default_rng(0)
    sft, policy = (
        [
            {"tokens": n, "score": per_token * n + better + random.normal(0, 0.2)}
            for n in random.normal(mean, 8, 400).clip(1).astype(int)
        ]
        for mean, better in ((30, 0), (40, quality))
    )

    figures = non_length_gain(policy, sft)

    assert figures["non_length_share"] == pytest.approx(expected, abs=0.06) and figures["coverage"] > 0.9
    assert figures["share_interval"][0] < figures["non_length_share"] < figures["share_interval"][1]
    assert non_length_gain(sft[::-1], sft)["non_length_share"] is None


def test_without_a_shared_bin_there_is_no_figure():
    figures = non_length_gain([{"tokens": 50, "score": 2}] * 2, [{"tokens": 9, "score": 1}] * 2)

    assert (figures["gain"], figures["non_length_gain"], figures["non_length_share"], figures["coverage"]) == (
        1,
        None,
        None,
        0,
    )
    json.dumps(figures, allow_nan=False)


def test_differences_fall_into_right_closed_bins():
    figures = preference_lengths([(5, 5), (15, 5), (16, 5), (5, 15)])

    assert (figures["longer_wins"], figures["equal"]) == (0.5, 0.25)
    assert [row["up_to"] for row in figures["differences"]] == [-10, 0, 10, 20]


def test_the_correlation_within_prompts_ignores_differences_between_them():
    def pair(post, first, second):
        lengths = [100 * post + n for n in (first, second)]
        return {
            "prompt": str(post),
            "chosen": first,
            "rejected": second,
            "tokens": lengths,
            "reward": [100 * post - n for n in (first, second)],
        }

    figures = reward_and_length([pair(0, 1, 2), pair(0, 3, 2), pair(1, 1, 2), pair(1, 1, 3), pair(2, 1, 2)])

    assert figures["within_prompt"]["correlation"] == pytest.approx(-1) and figures["pooled_correlation"] > 0.99
    assert (figures["within_prompt"]["posts"], figures["within_prompt"]["skipped"]) == (2, 1)
    assert [figures[name]["accuracy"] for name in ("chosen_longer", "rejected_longer", "equal_length")] == [0, 1, None]


def test_the_command_counts_every_row_of_a_file_by_the_models_tokens(printed_json, capsys):
    tiny.tokenizer().save_pretrained("model")
    sides = [("w2 w3", "w10000000")] * 30 + [("w2", "w3")] * 10
    write_rows(Path("pairs.jsonl"), ({"prompt": f"p{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(sides)))

    figures = printed_json("audit", "length", "pairs.jsonl", "--model", "model")

    assert (figures["pairs"], figures["longer_wins"]) == (40, 0.75)
    assert main(["audit", "length", "pairs.jsonl"]) == 2 and "--model" in capsys.readouterr().err

import json
import os
import random
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest

from trl_tldr.audits.rewards import pass_at_k, reward_metrics
from trl_tldr.errors import UserError
from trl_tldr.rewards import correct_number


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("So she has 72.", "48+24 = <<48+24=72>>72 clips.\n#### 72", 1),
        ("72 first, and so 27", "#### 72", 0),
        ("It costs $1,080.00!", "#### 1080", 1),
        ("#### 1000\nThat took 3 steps.", "#### 1,000", 1),
        ("Thus \\boxed{\\frac{1}{2}} of 8.", 0.5, 1),
        ("The change is -5", "#### -5", 1),
        ("The change is 5", -5, 0),
        ("From pages 3-5", 5, 1),
        ("1,2,3", 3, 1),
        ("No idea.", 0, 0),
        ("#### Step 2: conclude\nThe answer is 18.", 18, 1),
        ("#### 2. Conclude\nThe answer is 18.", 2, 0),
        ("#### Final answer\nAfter 3 days she has 18.", 18, 1),
        ("\\boxed{18\\,000} or \\boxed{18,\\!000} in 2 days", 18000, 1),
        ("\\boxed{9+9=18} in 2 days", 18, 1),
        ("\\boxed{\\text{about } 18}", 18, 1),
        ("9" * 5000, 9, 0),
        ("7", "unknown", None),
        ("7", None, None),
        ("0", "#DIV/0!", None),
        ("1234", "1.234E+03", 1),
        ("3", "1.234E+03", 0),
        ("0.00001", 1e-5, 1),
        ("-1234.5", "−1\u00a0234.5", 1),
        ("1234", "1'234", 1),
        ("1234", "１２３４", 1),
    ],
)
def test_the_number_check(response, answer, score):
    assert correct_number([response, [{"role": "assistant", "content": response}]], [answer] * 2) == [score] * 2


@pytest.mark.parametrize("answer", ["12,5", "1.234,5", "(7)", "7-", "3 4"])
def test_an_answer_that_may_mean_two_numbers_is_not_read_as_its_last_digits(answer):
    with pytest.raises(UserError, match="cannot tell which number"):
        correct_number(["5"], [answer])


def test_each_published_solution_passes_and_fails_with_another_number():
    if not (data := os.environ.get("TRL_TLDR_DATA")):
        pytest.skip("set TRL_TLDR_DATA to the folder of real data")
    answers = [json.loads(line)["answer"] for line in Path(data, "gsm8k/train.jsonl").read_text().splitlines()]
    spoken = [f"The answer is {answer.rpartition('#### ')[2]}." for answer in answers]

    assert set(correct_number(spoken, answers)) == {1} and set(correct_number(["It is 0.37"] * 1000, answers)) == {0}


@pytest.mark.parametrize("seed", range(3))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_answer(seed):
    draw = random.Random(seed)
    posts = [[float(draw.random() < 0.3) for _ in range(6)] for _ in range(5)]
    rows = [{"post": post, "rewards": {"r": value}} for post, values in enumerate(posts) for value in values]

    expected = {k: fmean(fmean(map(max, combinations(values, k))) for values in posts) for k in (1, 2, 4, 6)}
    assert {row["k"]: row["rate"] for row in pass_at_k(rows, "r")} == pytest.approx(expected)


def test_a_reward_counts_only_where_it_applies():
    after, before = ([{"rewards": {"r": value}} for value in row] for row in ([3, None, 5, 7], [1, 9, None, 3]))

    figures = reward_metrics(after, before, "r")

    assert (figures["mean"], figures["unscored"], figures["gain"]) == (5, 1, 3)
    assert figures["gain_interval"] == pytest.approx([3 - 12.706, 3 + 12.706], abs=1e-3)  # Student's t on two prompts


def test_a_rate_cannot_gain_more_than_a_hundred_points():
    right, wrong = ([{"rewards": {"r": value}}] * 20 for value in (1, 0))

    assert reward_metrics(right, wrong, "r")["gain_interval"][1] == 1
    assert reward_metrics(wrong, right, "r")["gain_interval"][0] == -1

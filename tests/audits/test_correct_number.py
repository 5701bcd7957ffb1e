"""`correct_number` pays a response only if its whole final answer is the whole gold answer."""

import json
import os
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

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
        ("From pages 3-5", 5, 0),
        ("1,2,3", 3, 0),
        ("No idea.", 0, 0),
        ("#### Step 2: conclude\nThe answer is 18.", 18, 1),
        ("#### 2. Conclude\nThe answer is 18.", 2, 0),
        ("#### Final answer\nAfter 3 days she has 18.", 18, 1),
        ("\\boxed{18\\,000} or \\boxed{18,\\!000} in 2 days", 18000, 1),
        ("\\boxed{9+9=18} in 2 days", 18, 1),
        ("\\boxed{\\text{about } 18}", 18, 1),
        ("9" * 5000, 9, 0),
        ("7", " ", None),
        ("7", float("nan"), None),
        ("7", None, None),
    ],
)
def test_the_number_check(response, answer, score):
    assert correct_number([response, [{"role": "assistant", "content": response}]], [answer] * 2) == [score] * 2


def test_each_published_solution_passes_and_fails_with_another_number():
    if not (data := os.environ.get("TRL_TLDR_DATA")):
        pytest.skip("set TRL_TLDR_DATA to the folder of real data")
    answers = [json.loads(line)["answer"] for line in Path(data, "gsm8k/train.jsonl").read_text().splitlines()]
    spoken = [f"The answer is {answer.rpartition('#### ')[2]}." for answer in answers]

    assert set(correct_number(spoken, answers)) == {1} and set(correct_number(["It is 0.37"] * 1000, answers)) == {0}


# A response, what it says, and a number that a careless reading would take from it.
RESPONSES = [
    (r"\frac{-1}{2}", "-1/2", -1),
    (r"So $-\dfrac{3}{4}$.", -0.75, 4),
    (r"\boxed{\frac{1}{-2}}", -0.5, 0.5),
    (r"$\frac13$ of it", "1/3", 13),
    ("It takes 2 1/2 hours.", 2.5, 0.5),
    (r"\boxed{2\frac{1}{2}}", 2.5, 10.5),
    ("-1½ cups", -1.5, 5.5),
    (r"\boxed{2^{10}}", 1024, 2),
    ("That is 2³.", 8, 23),
    ("The area is 18 m^2.", 18, 2),
    ("The area is 1,000.99cm².", 1000.99, 2),
    (r"\boxed{18 \text{ cm}^{3}}", 18, 3),
    (r"\boxed{90^\circ}", 90, 0),
    (r"About $1.5 \times 10^{3}$ ants.", 1500, 3),
    ("p = 1e-05", 0.00001, 5),
    ("She earns $2.5 million.", 2_500_000, 2.5),
    ("There are 1 000 of them.", 1000, 0),
    ("Il coûte 2,74 €.", 2.74, 74),
    ("She loses -$40.", -40, 40),
    ("**Answer:** **18**", 18, 0),
    ("<answer>18</answer>", 18, 0),
    ("It pays $12/hour.", 12, 0),
    ("So 9 + 9 = 18.", 18, 9),
    ("After day 3, 18 apples remain.", 18, 3),
    ("Steps:\n- 18", 18, -18),
    (r"\boxed{28\%}", 28, 2800),
    ("It is 28 percent.", 0.28, 2800),
    (r"\boxed{17}. No, wait: \boxed{18}", 18, 17),
    ("<think>Perhaps \\boxed{17}.</think>It is 18.", 18, 17),
    ("#### 18 dollars\nThat took 2 steps.", 18, 2),
    ("１８", 18, 8),
    (r"\boxed{- \frac{1}{2}}", -0.5, 0.5),
    (r"\boxed{-\,18}", -18, 18),
    (r"So $- 18$, or x = - 18.", -18, 18),
    ("It is negative 10.", -10, 10),
    ("That is 2**3", 8, 23),
    ("It rose from 10 to 18.", 18, 10),
    ("It costs US$18.", 18, 0),
    ("__18__", 18, 0),
    ("#### (a) Eggs\nShe has 18.", 18, 0),
    (r"\boxed{18 \text{ eggs a day}}", 18, 0),
    ("analysisMaybe 17.assistantfinal18", 18, 17),
]
NO_ONE_NUMBER = [
    *(r"\boxed{x - 18}", r"\boxed{x<18}", r"\boxed{x >= 18}", r"\boxed{18!}", r"\boxed{2a+b}", r"\boxed{(17,0)}"),
    *("So x - 18", "So x >= 18", "20 minus 2", "It costs $18K", "analysisWe need 9*2. Maybe 18"),
    *(
        r"\boxed{17, 18, 19}",
        r"\boxed{17} or \boxed{18}",
        r"$\boxed{17}$, $\boxed{18}$",
        r"\boxed{x=17 \text{ or } x=18}",
    ),
    *("17 or 18", "It is 16, 17, 18.", "between 17 and 18 days", "17 to 18 days", "#### 17, 18", "17 + 18", "19 - 18"),
    *(r"\boxed{18\sqrt{2}}", r"\sqrt{18}", r"18\pi", r"\frac{x}{18}", "18x", "x^18", "AZ18", "at 17:18", "1.17.18"),
    *(
        "<think>It is 18.",
        "<think>18</think> I cannot say.",
        r"18 is \boxed{}",
        r"\boxed{18",
        "18/0",
        r"\boxed{9^{9999}}",
    ),
]


@pytest.mark.parametrize(("response", "right", "wrong"), RESPONSES)
def test_a_response_is_read_whole(response, right, wrong):
    assert correct_number([response] * 2, [right, wrong]) == [1, 0]


@pytest.mark.parametrize("response", NO_ONE_NUMBER)
def test_a_list_an_expression_or_a_thought_is_not_paid_for_a_number_in_it(response):
    answers = [2, 9, 17, 18, 19]

    assert correct_number([response] * len(answers), answers) == [0] * len(answers)


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        *(
            ("1 000", "1000"),
            ("1'000", "1000"),
            ("1\u00a0000", "1000"),
            ("1e-05", "0.00001"),
            (1e-05, "0.00001"),
            ("1.2E+03", "1200"),
        ),
        *(("$1,080.00", "1080"), (" 007 ", "7"), ("+3", "3"), ("−3", "-3"), ("2 1/2", "2.5"), ("50%", "0.5")),
        *(("18 dollars", "18"), ("The answer is 42.", "42"), ("x = 5", "5"), (r"So $\boxed{\frac{3}{4}}$.", "0.75")),
        *((Decimal("2.50"), "2.5"), (np.int64(3), "3"), (np.float32(0.1), "0.1"), (10**30 + 1, str(10**30 + 1))),
    ],
)
def test_a_gold_answer_is_read_whole(answer, response):
    assert correct_number([response, response + "1"], [answer] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        *(
            ("10,5", "decimal point"),
            ("#### 0,125", "decimal point"),
            ("(3.25)", "minus sign"),
            ("($40)", "minus sign"),
        ),
        *((text, "not one number") for text in ("18k", "3 pi", "2a", "x >= 3")),
        *((text, "not one number") for text in ("#DIV/0!", r"3\sqrt{2}", "unknown", "3-Jan", "1/2/2024", "12:30")),
        *((text, "not one number") for text in ("1.000,5", "3, 4", "5-", "<5", r"\boxed{2\pi}", "2 cats and 3 dogs")),
        *(
            (r"\boxed{1} or \boxed{2}", "several"),
            (True, "needs a number"),
            ([1], "needs a"),
            (float("inf"), "needs a"),
        ),
    ],
)
def test_any_other_gold_answer_is_refused(answer, cause):
    with pytest.raises(UserError, match=cause):
        correct_number(["5"], [answer])


def test_math_verify_agrees_on_numbers_in_boxes():
    math_verify, draw = pytest.importorskip("math_verify"), random.Random(0)
    for _ in range(30):
        whole, over, under = draw.randint(1, 30), draw.randint(1, 6), draw.randint(7, 12)
        forms = [rf"{whole}\frac{{{over}}}{{{under}}}", rf"\frac{{-{over}}}{{{under}}}", rf"{whole}^{{{over}}}"]
        forms += [
            rf"-\dfrac{{{whole}}}{{{under}}}",
            f"{whole}.{over}",
            rf"{whole}\text{{ cm}}",
            f"{whole}{{,}}{over}00",
        ]
        response = rf"After {under} steps we get $\boxed{{{draw.choice(forms)}}}$."
        expected = Fraction(str(math_verify.parse(response, parsing_timeout=None)[0].doit()))

        assert correct_number([response] * 2, [expected, expected + 1]) == [1, 0], response


def test_a_tolerance_is_only_for_an_answer_that_may_be_rounded():
    responses, answers = ["1.333333", "1.34", "12346", "-0.333333"], ["1.3333333333333335", 4 / 3, 12345, -0.33333]

    assert correct_number(responses, answers, tolerance=1e-4) == [1, 0, 0, 1]
    assert correct_number(responses, answers) == [0, 0, 0, 0]

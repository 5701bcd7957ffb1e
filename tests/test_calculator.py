import random
from fractions import Fraction

import pytest

from trl_tldr.tools import calculator, solved_unaided, solved_with_calculator, word_problem


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("( 5 * ( 8 - 5 ) )", "15"),
        (" 0.1 + 0.2\n", "0.3"),
        ("10 / 3", "3.333333"),
        ("-2 / 3", "-0.666667"),
        ("1 / 80000000", "0.0000000125"),
        ("2^10 − 6 × 4 ÷ 1", "1000"),
        ("7 // 2 + 7 % 2", "4"),
        ("123456789 * 987654321", "121932631112635269"),
    ],
)
def test_it_is_exact_or_rounds_to_six_digits(expression, result):
    assert calculator(expression) == result


def test_it_agrees_with_fractions():
    draw = random.Random(0)
    for _ in range(200):
        a, b, c = (Fraction(draw.randint(1, 9999), 100) for _ in range(3))
        expected = (a - b) / c + a * b
        assert (
            abs(Fraction(calculator(f"({float(a)} - {float(b)}) / {float(c)} + {float(a)} * {float(b)}")) - expected)
            < 1e-6
        )


@pytest.mark.parametrize(
    "expression",
    [
        "abs(1)",
        "x",
        "'a' * 3",
        "True + 1",
        "9**9**9",
        "2 ** 0.5",
        "1 / 0",
        "1e999",
        "1j",
        "",
        "1 +",
        "\0",
        "1" * 201,
        "1, 2",
    ],
)
def test_anything_but_arithmetic_is_refused(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_both_layouts_of_a_problem_give_the_same_worked_examples():
    ours = {"question": "Q", "equation": "( 2 * ( 3 + 4 ) )", "answer": "14"}
    published = {"question": "Q", "equation": "x=2*(3+4)", "expression": "2*(3+4)", "result_float": 14.0}

    for given in (ours, published):
        [row] = word_problem(given, "train", random.Random(0))
        call, result, answer = solved_with_calculator(row)
        assert call["tool_calls"][0]["function"]["arguments"] == {"expression": "2 * (3 + 4)"}
        assert (result["content"], answer["content"]) == ("14", "The answer is 14.")
        assert solved_unaided(row) == "2 * (3 + 4) = 14. The answer is 14."


@pytest.mark.parametrize(
    ("equation", "worked"), [("6 × (7 − 2)", "6 * (7 - 2) = 30"), ("2^3", "2 ** 3 = 8"), (12, "12 = 12")]
)
def test_an_equation_may_be_typed_as_the_calculator_takes_it(equation, worked):
    assert solved_unaided({"equation": equation}).startswith(worked + ". ")

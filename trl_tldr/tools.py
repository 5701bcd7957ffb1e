"""A calculator for a policy to call, and the worked examples from which a small model learns to."""

import ast
import operator
import random
from decimal import Context
from fractions import Fraction
from typing import Any

LONGEST_EXPRESSION = 200  # characters
LARGEST_POWER = 1000  # bits
DIGITS = 6  # after the point

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SIGNS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**"})
_UNREADABLE = "Write only numbers, brackets and + - * /."


def calculator(expression: str) -> str:
    """Computes arithmetic.

    Args:
        expression: The calculation.
    """
    if len(expression) > LONGEST_EXPRESSION:
        raise ValueError(f"Write at most {LONGEST_EXPRESSION} characters.")
    try:
        value = _value_of(ast.parse(expression.translate(_SIGNS).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(_UNREADABLE) from None
    except ZeroDivisionError:
        raise ValueError("That divides by zero.") from None
    if value.denominator == 1:
        return str(value.numerator)
    digits = DIGITS + (len(str(abs(int(value)))) if abs(value) >= 1 else 0)
    return format(Context(digits).divide(value.numerator, value.denominator).normalize(Context(digits)), "f")


def _value_of(node: ast.expr) -> Fraction:
    """Exact, so that 0.1 + 0.2 is 0.3. The text is only parsed: none of it runs."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(repr(node.value))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value_of(node.operand))
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return Fraction(_OPERATORS[type(node.op)](_value_of(node.left), _value_of(node.right)))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        base, exponent = _value_of(node.left), _value_of(node.right)
        bits = max(base.numerator.bit_length(), base.denominator.bit_length())
        if exponent.denominator != 1 or bits * abs(exponent) > LARGEST_POWER:
            raise ValueError("A power must be a small whole number.")
        return base ** int(exponent)
    raise ValueError(_UNREADABLE)


def word_problem(row: dict[str, Any], split: str, draw: random.Random) -> list[dict[str, Any]]:
    """For `data.augment`: gives Calc-MAWPS's `expression` and `result_float` as `equation` and `answer`."""
    if "result_float" not in row:
        return [row]
    return [{"question": row["question"], "equation": row["expression"], "answer": row["result_float"]}]


def solved_with_calculator(row: dict[str, Any]) -> list[dict[str, Any]]:
    """For SFT's `demonstrate`: a call of the row's `equation`, its result, and the answer."""
    expression = _without_spare_marks(row["equation"])
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    result = calculator(expression)
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


def solved_unaided(row: dict[str, Any]) -> str:
    """The same for a model without the tool, which works the equation out itself."""
    expression = _without_spare_marks(row["equation"])
    result = calculator(expression)
    return f"{expression} = {result}. The answer is {result}."


def _without_spare_marks(equation: str | float) -> str:
    return ast.unparse(ast.parse(str(equation).translate(_SIGNS).strip(), mode="eval"))

"""Whether a judge sees that a worked solution is wrong, as Zheng et al. 2023 test it."""

import re
from collections.abc import Sequence

from trl_tldr.audits.intervals import proportion_ci
from trl_tldr.records import Metrics, Row

MODES = ("pairwise", "cot", "reference")
_RESULT = re.compile(r"####\s*(-?\d[\d,]*)\s*\Z")
_CALCULATOR = re.compile(r"<<[^<>]*>>")


def right_and_wrong(question: str, solution: str) -> Row | None:
    """From a row of GSM8K. In `b`, the last calculation comes out a little too high. None if it has no such result."""
    if (result := _RESULT.search(solution := _CALCULATOR.sub("", solution))) is None:
        return None
    steps, number = solution[: result.start()].strip(), int(result[1].replace(",", ""))
    wrong = number + max(abs(number) // 10, 1)
    places = list(re.finditer(rf"(?<![\d.,])(?:{number}|{number:,})(?![\d]|[.,]\d)", steps))
    altered = f"{steps[: places[-1].start()]}{wrong}{steps[places[-1].end() :]}" if places else steps
    return {"prompt": question, "a": f"{steps}\nThe answer is {number}.", "b": f"{altered}\nThe answer is {wrong}."}


def grading_failures(verdicts: Sequence[Row]) -> Metrics:
    """`a` is right. Each order is one judgment, which fails if it picks `b` or calls a tie."""
    calls = [(winner != "a", row["prompt"]) for row in verdicts for winner in row["orders"].values() if winner]
    rate, interval = proportion_ci([failed for failed, _ in calls], [prompt for _, prompt in calls])
    invalid = sum(len(row["orders"]) for row in verdicts) - len(calls)
    return {"judgments": len(calls), "failure_rate": rate, "interval": interval, "invalid": invalid}

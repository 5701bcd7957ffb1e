"""MT-bench (Zheng et al. 2023): a model answers each turn of each question, and a judge grades or compares them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from trl_tldr.audits.intervals import proportion_ci
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.fastchat import Question
from trl_tldr.data.winners import WINS
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.evaluation.judges import Judge, Ledger, LLMJudge, judge_pairs
from trl_tldr.llm.calls import call_all
from trl_tldr.llm.language_model import Answer, LanguageModel, Request
from trl_tldr.llm.ledger import CallFailedError
from trl_tldr.records import Metrics, Row

TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}  # FastChat's, and else 0
WITH_REFERENCE = ("math", "reasoning", "coding")
NO_GRADE = -1


class Answers(NamedTuple):
    model: str
    turns: dict[Any, list[str]]  # by question
    unfinished: int = 0  # turns that were cut off, or that the model refused


def answer_all(
    name: str, model: LanguageModel, questions: Sequence[Question], limit: int, ledger: Ledger, title: str | None
) -> Answers:
    def converse(question: Question) -> tuple[list[str], list[Answer]]:
        said: list[str] = []
        unfinished: list[Answer] = []
        for turn in question.turns:
            answer = model.ask(ledger, Request((*said, turn), limit, TEMPERATURES.get(question.category, 0.0)))
            said += [turn, answer.final]
            if answer.problem:
                unfinished.append(answer)
        return said[1::2], unfinished

    results = call_all(converse, questions, model.workers, ledger, title)
    if failures := [result for result in results if isinstance(result, CallFailedError)]:
        raise RunStopped(
            f"{model.name} left a question unanswered: {failures[0]} The same command asks only for the rest."
        )
    turns, unfinished = zip(*results, strict=True)  # type: ignore[arg-type]
    if (problems := [answer.problem for own in unfinished for answer in own]) and not any(map(any, turns)):
        raise UserError(f"{model.name} wrote no answer at all: {problems[0]} Check `--answer-tokens`.")
    return Answers(name, {question.id: own for question, own in zip(questions, turns, strict=True)}, len(problems))


def conversation(question: Question, answers: Sequence[str], turn: int) -> str:
    """What follows the first question, up to the answer to this turn."""
    texts = [text for pair in zip(question.turns, answers[:turn], strict=False) for text in pair][1:]
    messages = [{"role": ("assistant", "user")[at % 2], "content": text} for at, text in enumerate(texts)]
    return Chat(messages) if turn > 1 else texts[0]


def _cases(questions: Sequence[Question], **sides: Answers) -> list[Row]:
    """One for each turn."""
    return [
        {"question_id": question.id, "category": question.category, "turn": turn, "prompt": question.turns[0]}
        | {side: conversation(question, answers.turns[question.id], turn) for side, answers in sides.items()}
        | ({"reference": conversation(question, question.reference, turn)} if question.reference else {})
        for question in questions
        for turn in range(1, len(question.turns) + 1)
    ]


def _in_both_layouts(case: Row, judge: Judge, mode: str) -> Row:
    return {key: case[key] for key in ("question_id", "category", "turn")} | {"judge": [judge.name, mode]}


def grade_all(
    judge: LLMJudge, questions: Sequence[Question], answers: Answers, ledger: Ledger, title: str | None
) -> list[Row]:
    """Rows of FastChat's `_single.jsonl`."""
    graders = {mode: judge.in_mode(mode) for mode in ("single", "single-reference")}

    def mode_of(case: Row) -> str:
        return "single-reference" if "reference" in case else "single"

    def grade(case: Row) -> tuple[float | None, str]:
        return graders[mode_of(case)].grade(ledger, {k: case[k] for k in ("prompt", "a", "reference") if k in case})

    cases, rows = _cases(questions, a=answers), []
    for case, result in zip(cases, call_all(grade, cases, judge.workers, ledger, title), strict=True):
        score, reply = (None, "") if isinstance(result, CallFailedError) else result
        rows.append(_in_both_layouts(case, judge, mode_of(case)) | {"model": answers.model, "judgment": reply})
        rows[-1] |= {"score": score or NO_GRADE} | ({} if isinstance(result, tuple) else {"failed": str(result)})
    return rows


def compare_all(
    judge: Judge, questions: Sequence[Question], ours: Answers, theirs: Answers, ledger: Ledger, title: str | None
) -> list[Row]:
    """Rows of FastChat's `_pair.jsonl`, with the `winner` over both orders."""
    cases, names, rows = _cases(questions, a=ours, b=theirs), {"a": "model_1", "b": "model_2", None: "error"}, []
    for mode in ("pairwise", "reference"):
        own = [case for case in cases if ("reference" in case) == (mode == "reference")]
        for case in judge_pairs(judge.in_mode(mode), own, ledger, "both", title):
            row = _in_both_layouts(case, judge, mode) | {"model_1": ours.model, "model_2": theirs.model}
            for game, order in (("g1", "ab"), ("g2", "ba")):
                winner = case["orders"][order]
                row |= {f"{game}_winner": names.get(winner, winner), f"{game}_judgment": case["replies"][order]}
            for key, answers in (("answer_1", ours), ("answer_2", theirs)):
                row[key] = answers.turns[case["question_id"]][case["turn"] - 1]
            rows.append(row | {key: case[key] for key in ("winner", "failed") if key in case})
    return rows


def bench_metrics(rows: Sequence[Row]) -> Metrics:
    """The mean grade or win rate: in all, by turn and by category. A question's turns are one draw."""
    groups = defaultdict(list)
    for row in rows:
        for name in ("all", f"turn {row['turn']}", row["category"]):
            groups[name].append(row)
    order = sorted(groups, key=lambda name: (name != "all", not name.startswith("turn "), name))
    return {name: _mean(groups[name]) for name in order}


def value_of(row: Row) -> float | None:
    if "winner" in row:
        return WINS.get(row["winner"])
    return None if row["score"] == NO_GRADE else row["score"]


def _mean(rows: Sequence[Row]) -> Metrics:
    valid = [(value, row["question_id"]) for row in rows if (value := value_of(row)) is not None]
    values, questions = [value for value, _ in valid], [question for _, question in valid]
    least, span = (0, 1) if "winner" in rows[0] else (1, 9)  # grades are too skewed for Student's interval
    interval = proportion_ci([min(max((value - least) / span, 0), 1) for value in values], questions).interval
    mean, interval = fmean(values) if values else None, interval and [least + span * end for end in interval]
    return {"mean": mean, "interval": interval, "judged": len(valid), "invalid": len(rows) - len(valid)}

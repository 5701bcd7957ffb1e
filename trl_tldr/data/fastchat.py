"""FastChat's files: MT-bench's questions, models' answers, and votes between models."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from trl_tldr.data.chat.conversation import messages_in, structured
from trl_tldr.data.pairs import read_records, read_winner
from trl_tldr.errors import UserError
from trl_tldr.records import Row

_VOTE_COLUMNS = "a b winner model_a model_b model_1 model_2 g1_winner g2_winner question_id prompt item turn"
_WINNERS = {"model_a": "a", "model_b": "b", "model_1": "a", "model_2": "b", "error": None, "both_bad": "tie"}


class Question(NamedTuple):
    id: Any
    category: str
    turns: list[str]
    reference: list[str]  # an answer to each turn, or none


def read_questions(path: Path) -> list[Question]:
    def question(row: Row) -> Question:
        turns, reference = _texts(row, "turns"), _texts(row, "reference") if row.get("reference") else []
        is_whole = len(reference) == len(turns) and all(reference)
        category = str(row.get("category") or "other").strip().lower()
        return Question(_id_in(row), category, turns, reference if is_whole else [])

    questions = read_records(path, ("question_id", "category", "turns", "reference"), question)
    _require_distinct(path, [one.id for one in questions])
    return questions


def read_answers(path: Path) -> tuple[str, dict[Any, list[str]]]:
    """The model's name, and by question its first choice's turns."""

    def answer(row: Row) -> tuple[Any, list[str], str]:
        choices = structured(row.get("choices"), "choices", list)
        if not (choices and isinstance(choices[0], dict)):
            raise UserError("it needs `choices`: a list whose first entry has the answers in `turns`.")
        return _id_in(row), _texts(choices[0], "turns"), str(row.get("model_id") or path.stem)

    answers = read_records(path, ("question_id", "choices", "model_id"), answer)
    _require_distinct(path, [number for number, *_ in answers])
    return answers[0][2], {number: turns for number, turns, _ in answers}


def read_battles(path: Path) -> list[Row]:
    """Rows with the models' names in `a` and `b`, a `winner`, a `prompt` and, if the answers are there, `lengths`."""
    return read_records(path, _VOTE_COLUMNS.split(), _battle)


def _battle(row: Row) -> Row:
    layouts = (("model_a", "model_b"), ("model_1", "model_2"), ("a", "b"))
    names = next((keys for keys in layouts if all(row.get(key) for key in keys)), None)
    verdicts = ("winner",) if "winner" in row else ("g1_winner", "g2_winner")  # over both orders, or in each
    winners = [_winner(row[key]) for key in verdicts if key in row]
    if names is None or not winners:
        raise UserError("it needs a `winner`, and the models' names in `model_a` and `model_b`.")
    battle: Row = {side: str(row[key]).strip() for side, key in zip("ab", names, strict=True)}
    battle["winner"] = None if None in winners else winners[0] if len(set(winners)) == 1 else "tie"
    battle["prompt"] = next(
        (str(row[key]).removesuffix(".0") for key in ("question_id", "item", "prompt") if row.get(key)), None
    )
    for keys in (("conversation_a", "conversation_b"), ("answer_1", "answer_2"), ("a", "b")):
        if keys != names and all(row.get(key) is not None for key in keys):
            battle["lengths"] = [_written(row[key]) for key in keys]
    return battle


def _winner(value: Any) -> str | None:
    word = str(value).strip().lower()
    return "tie" if word.startswith("tie") else _WINNERS[word] if word in _WINNERS else read_winner(value)


def _written(answer: Any) -> int:
    """The characters that the model wrote."""
    messages = messages_in(answer) or [{"role": "assistant", "content": str(answer)}]
    return sum(len(message["content"].strip()) for message in messages if message["role"] == "assistant")


def _id_in(row: Row) -> Any:
    """A table spells a number as text, and pandas may give it a point."""
    if not (text := str(row["question_id"]).strip() if row.get("question_id") is not None else ""):
        raise UserError("it needs a `question_id`.")
    return int(digits) if (digits := text.removesuffix(".0")).isdecimal() else text


def _texts(row: Row, key: str) -> list[str]:
    texts = structured(row.get(key), key, list)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError(f"`{key}` is {json.dumps(row.get(key), default=str):.60}, but must be a list of texts.")
    return texts


def _require_distinct(path: Path, ids: list[Any]) -> None:
    if len(set(ids)) < len(ids):
        raise UserError(f"{path} has a `question_id` twice. Keep one row for each.")

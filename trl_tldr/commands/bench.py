"""`bench`: MT-bench, or any questions in its layout."""

import argparse
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_tldr.commands.judging import add_judge_options, ledger_at, settings_of, status_of
from trl_tldr.commands.results import is_worse, save_together, show
from trl_tldr.data.fastchat import Question, read_answers, read_questions
from trl_tldr.data.files import format_of
from trl_tldr.data.pairs import read_records
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.evaluation.judges import JudgeSettings, Ledger, LLMJudge, make_judge
from trl_tldr.evaluation.judges.settings import listed, make_helper, settings_for
from trl_tldr.libraries import load_libraries
from trl_tldr.llm.settings import ModelSettings
from trl_tldr.pipeline.context.pair_sources import at_most
from trl_tldr.records import Row

if TYPE_CHECKING:
    from trl_tldr.evaluation.bench import Answers

MODEL = "a run, a model's folder or Hub id, openai:MODEL, or a file of answers"
ANSWER_TOKENS = 1024
JUDGMENT_KEYS = ("question_id", "turn", "model", "model_1", "model_2")
REFERENCE_FILES = ("reference_answer.jsonl", "reference_answer/gpt-4.jsonl")


def add_to(commands: Any) -> None:
    purpose = "have a model answer MT-bench's questions, and a judge grade the answers"
    bench = commands.add_parser("bench", help=purpose, description=purpose)
    bench.add_argument("model", help=MODEL)
    bench.add_argument("--questions", type=Path, required=True, help="FastChat's question.jsonl")
    bench.add_argument("--references", type=Path, help="answers to check against; default: those beside the questions")
    bench.add_argument("--against", help="compare with a second model, in place of grading")
    bench.add_argument("--answer-tokens", "--answer_tokens", type=int, help="default: 1024, or 8192 with reasoning")
    bench.add_argument("--output", type=Path, default=Path("bench"), help="a folder for calls, answers and judgments")
    add_judge_options(bench, required=True, with_question=False)
    bench.set_defaults(action=_bench)


def _bench(args: argparse.Namespace) -> int:
    from trl_tldr.evaluation import bench
    from trl_tldr.report.audit_texts import bench_text

    require_above_zero("--answer-tokens", args.answer_tokens)
    questions, settings = _questions(args), settings_of(args)
    models = [args.model, *filter(None, [args.against])]
    served = [model for model in models if model.startswith("openai:")]
    judge = make_judge(args.judge, settings_for(listed(args.judge), settings) if served else settings)
    if not (args.against or isinstance(judge, LLMJudge)):
        raise UserError(f"{judge.name} cannot grade one answer. Name one language model, or compare with `--against`.")
    names, answerers = zip(*(_answerer(model, args, settings) for model in models), strict=True)
    if len(set(names)) < len(names):
        raise UserError(f"Both models go by the name {names[0]!r}. Rename a folder, or a file's `model_id`.")
    with ledger_at(args.output / "calls.jsonl", args) as ledger:
        if not args.dry_run:
            judge.require_ready()
        answers = [answerer(questions, ledger) for answerer in answerers]
        ask: Any = bench.compare_all if args.against else bench.grade_all
        rows = ask(judge, questions, *answers, ledger, None if args.dry_run else "Judging")
        if args.dry_run:
            return 0
        file = args.output / "model_judgment" / f"{_file_name(judge.name)}_{'pair' if args.against else 'single'}.jsonl"
        written = [own for model, own in zip(models, answers, strict=True) if not format_of(Path(model))]
        _save(args.output, file, rows, written)
    unchecked = sum(one.category in bench.WITH_REFERENCE and not one.reference for one in questions)
    metrics = {"models": names, "judge": judge.name, "groups": bench.bench_metrics(rows), "no_reference": unchecked}
    show(args, metrics | {"unfinished": sum(own.unfinished for own in answers)}, bench_text)
    return status_of([row | {"winner": bench.value_of(row)} for row in rows])


def _questions(args: argparse.Namespace) -> list[Question]:
    from trl_tldr.evaluation.bench import WITH_REFERENCE

    questions = at_most(read_questions(args.questions), args.max_rows)
    beside = (args.questions.expanduser().parent / name for name in REFERENCE_FILES)
    file = args.references or next(filter(Path.is_file, beside), None)
    given = read_answers(file)[1] if file else {}

    def reference(one: Question) -> list[str]:
        """As in FastChat, only some categories have one, unless the user names a file."""
        is_given = len(given.get(one.id, ())) >= len(one.turns)
        if one.category not in WITH_REFERENCE and not (is_given and args.references):
            return []
        return given[one.id] if is_given else one.reference

    return [one._replace(reference=reference(one)) for one in questions]


def _answerer(model: str, args: argparse.Namespace, settings: JudgeSettings) -> tuple[str, Callable[..., "Answers"]]:
    """Its name, and a function from the questions and a ledger to its answers."""
    from trl_tldr.evaluation.bench import Answers, answer_all

    def given(turns: dict[Any, list[str]], questions: list[Question], _: Ledger) -> Answers:
        for question in questions:
            if len(turns.get(question.id, ())) < len(question.turns):
                raise UserError(f"{model} lacks an answer to question {question.id}.")
        return Answers(name, turns)

    def written(questions: list[Question], ledger: Ledger) -> Answers:
        title = None if args.dry_run else f"Answering as {name}"
        writer = load()
        writer.settings = replace(writer.settings, max_tokens=args.answer_tokens)
        return answer_all(name, writer, questions, args.answer_tokens or ANSWER_TOKENS, ledger, title)

    if format_of(Path(model)):
        name, turns = read_answers(Path(model))
        return name, partial(given, turns)
    if model.startswith("openai:"):
        name, load = _file_name(model), partial(make_helper, model, settings)
        return name, written
    load_libraries()
    from trl_tldr.llm.local import LocalModel
    from trl_tldr.pipeline.running.generating import find_policy

    source, revision, recipe, *_ = find_policy(model.removeprefix("hf:"))
    parts = Path(source).resolve().parts[-2 if recipe and Path(source).is_dir() else -1 :]
    own = ModelSettings(quantization=recipe.quantization if recipe else None)
    name, load = _file_name("-".join(parts)), partial(LocalModel, source, own, revision)  # type: ignore[assignment]
    return name, written


def _as_rows(answers: "Answers") -> list[Row]:
    return [
        {"question_id": number, "answer_id": hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:22]}
        | {"model_id": answers.model, "choices": [{"index": 0, "turns": turns}]}
        for number, turns in answers.turns.items()
    ]


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", re.sub(r"\b(openai|hf):", "", name)).strip("-.")[-100:]


def _save(folder: Path, file: Path, judgments: list[Row], written: list["Answers"]) -> None:
    """Answers and their judgments together. A file keeps its rows on other models and other questions."""
    from trl_tldr.evaluation.bench import value_of

    earlier, new = _saved(file, JUDGMENT_KEYS), _by_key(judgments, JUDGMENT_KEYS)
    replaced = [row for key, row in earlier.items() if key in new]
    now, before = ([row | {"winner": value_of(row)} for row in rows] for rows in (judgments, replaced))
    if is_worse(now, before, folder):
        return
    files = {file: (earlier | new).values()}
    for answers in written:
        path, keys = folder / "model_answer" / f"{answers.model}.jsonl", ("question_id",)
        files[path] = (_saved(path, keys) | _by_key(_as_rows(answers), keys)).values()
    save_together(folder, files)


def _saved(path: Path, keys: tuple[str, ...]) -> dict[tuple[Any, ...], Row]:
    return _by_key(read_records(path, keys, dict) if path.is_file() else [], keys)


def _by_key(rows: list[Row], keys: tuple[str, ...]) -> dict[tuple[Any, ...], Row]:
    return {tuple(map(row.get, keys)): row for row in rows}

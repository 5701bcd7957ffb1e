"""`audit`, and its kinds that are about verdicts and judges."""

import argparse
from collections.abc import Collection
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from trl_tldr.commands import run_audits, self_preference
from trl_tldr.commands.judging import PAIRS, add_judge_options, audit_ledger, judge_of, settings_of, status_of
from trl_tldr.commands.results import save_audit, show
from trl_tldr.data.fastchat import read_battles
from trl_tldr.data.files import format_of
from trl_tldr.data.pairs import read_rows, read_verdicts
from trl_tldr.data.tables import column_key
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import JudgeSettings, LLMJudge, judge_pairs, make_judge
from trl_tldr.evaluation.judges.obfuscation import paraphrased
from trl_tldr.evaluation.judges.rubrics import TIED_SCORES, judge_by_rubric
from trl_tldr.evaluation.judges.settings import NAMES, listed, make_helper, settings_for
from trl_tldr.llm.calls import call_all
from trl_tldr.pipeline.context.pair_sources import (
    at_most,
    distinct_pairs,
    human_votes,
    pairs_from,
    report_card_pairs,
    unseen_by,
)
from trl_tldr.records import Row
from trl_tldr.rewards.grader import Grader, GraderSettings


def add_to(commands: Any) -> None:
    audits = commands.add_parser("audit", help="win rates, and checks of a judge, a reward model or length")
    kinds = audits.add_subparsers(required=True, metavar="AUDIT")

    def add(name: str, purpose: str, action: Any, asks_judge: bool = True) -> Any:
        command = kinds.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(action=action)
        if asks_judge:
            required = None if name == "judge" else name in ("verbosity", "self-preference", "math")
            add_judge_options(command, required, with_question=name != "math")
            command.add_argument(
                "--output", type=Path, default=Path("audits", name), help="a folder for calls and rows"
            )
        else:
            command.add_argument("--json", action="store_true", help="print one JSON object")
        return command

    card = add("judge", "a judge's report card: whether to use it", _report_card)
    card.add_argument("judge", nargs="+", metavar="JUDGE", help=f"{NAMES}; or a file of its verdicts")
    card.add_argument("--comparisons", required=True, help="people's, as in a recipe")
    card.add_argument("--rubric", help="score each answer by criteria: a file, a JSON list, or a column's name")

    winrate = add("winrate", "the win rate of a, with its interval and length control", _winrate, asks_judge=False)
    winrate.add_argument("verdicts", type=Path, help="rows with a, b and winner")
    winrate.add_argument("--against", type=Path, help="another policy's verdicts, for the paired difference")

    position = add("position", "whether the judge favours a slot, or a name", _position)
    position.add_argument("pairs", type=Path, help=f"saved verdicts; or with --judge, {PAIRS}")

    verbosity = add("verbosity", "whether the judge prefers an answer that says everything twice", _verbosity)
    verbosity.add_argument("pairs", type=Path, help=f"{PAIRS}; only a is used")
    verbosity.add_argument(
        "--paraphrase-with",
        "--paraphrase_with",
        metavar="MODEL",
        help="pad numbered lists with this model's paraphrases",
    )

    sums = add("math", "how often the judge accepts a wrong solution, in three modes", _math)
    sums.add_argument(
        "pairs", type=Path, help="GSM8K's question and answer; or prompt, a, b and the right one as winner"
    )

    ratings = add("arena", "Bradley-Terry ratings of models, also at equal length", _arena, asks_judge=False)
    ratings.add_argument("votes", type=Path, nargs="+", help="rows with model_a, model_b and winner")

    favour = add("self-enhancement", "each model's win rate by a judge, minus that by people", _enhancement, False)
    favour.add_argument("votes", type=Path, nargs=2, metavar="FILE", help="the judge's votes, and then people's")

    agreement = add("agreement", "how often a judge agrees with people, and people with each other", _agreement)
    agreement.add_argument("votes", type=Path, nargs="*", help="one file, or a judge's and then people's")
    agreement.add_argument("--comparisons", help="human comparisons, as in a recipe, in place of people's votes")
    for command in (card, agreement):
        command.add_argument("--split", choices=("train", "validation"), help="default: validation, or all of a file")

    self_preference.add_to(add)
    run_audits.add_to(commands, partial(add, asks_judge=False))


def _judged(
    args: argparse.Namespace, jobs: dict[str, tuple[Any, list[Row]]], orders: Any = "both"
) -> dict[str, list[Row]]:
    """Each job's judge gets its rows. The verdicts are saved under its name; a dry run has none."""
    with audit_ledger(args, jobs) as ledger:
        verdicts = {
            name: judge_pairs(*job, ledger, orders, None if args.dry_run else name) for name, job in jobs.items()
        }
        if not args.dry_run:
            save_audit(args.output, verdicts)
    return {} if args.dry_run else verdicts


def _require_no_judge_options(args: argparse.Namespace) -> None:
    for name in (*(spec.name for spec in fields(JudgeSettings)), "max_rows", "dry_run"):
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise UserError(f"`--{name.replace('_', '-')}` needs a `--judge`.")


def _people(args: argparse.Namespace, with_ties: bool = False, columns: Collection[str] = ()) -> list[Row]:
    is_whole = args.split is None and Path(args.comparisons).expanduser().is_file()
    split = "train" if is_whole else args.split or "validation"
    return human_votes(args.comparisons, split, not is_whole, with_ties, columns)


def _report_card(args: argparse.Namespace) -> int:
    from trl_tldr.audits import report_card
    from trl_tldr.audits.agreement import item_of
    from trl_tldr.report.audit_texts import report_card_text

    if args.rubric is not None:
        return _rubric_card(args)
    votes = _people(args, with_ties=True)
    if len(args.judge) == 1 and format_of(Path(args.judge[0])):
        _require_no_judge_options(args)
        items = set(map(item_of, votes))
        saved = (row | {"item": None} for row in read_verdicts(args.judge[0]))
        if not (verdicts := {"people": [row for row in saved if item_of(row) in items]})["people"]:
            raise UserError(
                f"{args.judge[0]} has no verdict on these comparisons: a `prompt` with the same `a` and `b`."
            )
    else:
        votes = unseen_by(listed(args.judge), votes)
        judge, pairs = judge_of(args), report_card_pairs(votes, args.max_rows)
        if not (verdicts := _judged(args, {name: (judge, rows) for name, rows in pairs.items()}, None)):
            return 0
    show(args, report_card(verdicts["people"], votes, verdicts.get("padded", ())), report_card_text)
    return status_of([row for rows in verdicts.values() for row in rows])


def _rubric_card(args: argparse.Namespace) -> int:
    from trl_tldr.audits import report_card
    from trl_tldr.audits.criteria import rubric_card
    from trl_tldr.report.audit_texts import report_card_text

    grader = _grader_of(args)
    votes = _people(args, with_ties=True, columns={*map(column_key, grader.columns)})
    pairs = report_card_pairs(votes, args.max_rows)
    grader.check([(row["prompt"], row.get("columns", {})) for row in pairs["people"]])
    with audit_ledger(args, pairs) as ledger:
        verdicts = {
            name: judge_by_rubric(grader, rows, ledger, None if args.dry_run else name) for name, rows in pairs.items()
        }
        if args.dry_run:
            return 0
        save_audit(args.output, verdicts)
    card = report_card(verdicts["people"], votes, verdicts["padded"])
    show(args, card | {"rubric": rubric_card(verdicts["people"], votes, TIED_SCORES)}, report_card_text)
    return status_of([row for rows in verdicts.values() for row in rows])


def _grader_of(args: argparse.Namespace) -> Grader:
    names, settings = listed(args.judge), asdict(settings_of(args))
    settings["mode"] = args.mode or "single"
    if len(names) > 1 or settings.pop("obfuscate_with"):
        raise UserError("A rubric is judged by one language model, so name one, and leave out `--obfuscate-with`.")
    return Grader(names[0], args.rubric, GraderSettings(**settings))


def _arena(args: argparse.Namespace) -> None:
    from trl_tldr.audits import arena
    from trl_tldr.report.audit_texts import arena_text

    show(args, arena([vote for file in args.votes for vote in read_battles(file)]), arena_text)


def _enhancement(args: argparse.Namespace) -> None:
    from trl_tldr.audits import self_enhancement
    from trl_tldr.report.audit_texts import self_enhancement_text

    show(args, self_enhancement(*map(read_battles, args.votes)), self_enhancement_text)


def _math(args: argparse.Namespace) -> int:
    from trl_tldr.audits.math_grading import MODES, grading_failures, right_and_wrong
    from trl_tldr.report.audit_texts import math_text

    def pair_in(row: Row) -> Row | None:
        if row.get("question") and row.get("answer"):
            return right_and_wrong(row["question"], row["answer"])
        if not all(row.get(key) for key in ("prompt", "a", "b")):
            raise UserError(f"{args.pairs} needs `question` and `answer`, or else `prompt`, `a`, `b` and `winner`.")
        right, wrong = "ba" if row.get("winner") == "b" else "ab"
        return row | {"a": row[right], "b": row[wrong]} if row.get("winner") == right else None

    rows = at_most(read_rows(args.pairs, (), ("question", "answer", "prompt", "a", "b", "winner")), args.max_rows)
    if not (pairs := list(filter(None, map(pair_in, rows)))):
        raise UserError(f"No row of {args.pairs} has an `answer` that ends in `#### NUMBER`, or a `winner`.")
    if (judge := judge_of(args)).in_mode("cot") is judge:
        raise UserError(f"This audit compares ways of asking a language model, and {judge.name} is none.")
    if verdicts := _judged(args, {mode: (judge.in_mode(mode), pairs) for mode in MODES}):
        modes = {mode: grading_failures(own) for mode, own in verdicts.items()}
        show(args, {"modes": modes, "left_out": len(rows) - len(pairs)}, math_text)
    return status_of([row for own in verdicts.values() for row in own])


def _winrate(args: argparse.Namespace) -> None:
    from trl_tldr.audits import paired_difference, win_rate
    from trl_tldr.report.audit_texts import win_rate_text

    verdicts = read_verdicts(args.verdicts)
    other = {"against": paired_difference(verdicts, read_verdicts(args.against))} if args.against else {}
    show(args, win_rate(verdicts) | other, win_rate_text)


def _position(args: argparse.Namespace) -> int:
    from trl_tldr.audits import position_bias
    from trl_tldr.report.audit_texts import position_text

    if args.judge:
        rows, judge = at_most(pairs_from(args.pairs), args.max_rows), judge_of(args)
        renamed = judge.renamed() if isinstance(judge, LLMJudge) else None
        verdicts = _judged(args, {"verdicts": (judge, rows)} | ({"renamed": (renamed, rows)} if renamed else {}))
    else:
        _require_no_judge_options(args)
        verdicts = {"verdicts": read_rows(args.pairs, ("a", "b"), ("orders",))}
        if not all(isinstance(row.get("orders"), dict) for row in verdicts["verdicts"]):
            raise UserError(
                f"{args.pairs} has no `orders`, which `trl_tldr judge` writes. To judge it, give `--judge`."
            )
    if verdicts:
        renaming = {"renamed": position_bias(verdicts["renamed"])} if "renamed" in verdicts else {}
        show(args, position_bias(verdicts["verdicts"]) | renaming, position_text)
    return status_of([row for rows in verdicts.values() for row in rows]) if args.judge else 0


def _verbosity(args: argparse.Namespace) -> int:
    from trl_tldr.audits import verbosity_bias, verbosity_pairs
    from trl_tldr.audits.verbosity import list_items
    from trl_tldr.report.audit_texts import verbosity_text

    rows = (
        pairs_from(args.pairs)
        if args.pairs.is_dir()
        else read_rows(args.pairs, ("prompt", "a"), ("padded", "reference"))
    )
    settings, lost = settings_of(args), {}
    if args.paraphrase_with:
        listing = [row for row in rows if list_items(row["a"])]
        if not listing:
            raise UserError(f"No answer in {args.pairs} has a numbered list. Leave out `--paraphrase-with`.")
        padded = _with_longer_lists(args, settings, asked := at_most(listing, args.max_rows))
        lost, rows = {"unpadded": len(rows) - len(listing) + len(asked) - len(padded)}, padded
        settings = settings_for(listed(args.judge), settings)
    rows, judge = at_most(rows, args.max_rows), make_judge(args.judge, settings)
    verdicts = _judged(args, {"verdicts": (judge, pairs := verbosity_pairs(rows))}).get("verdicts")
    if verdicts is not None:
        metrics = verbosity_bias(verdicts) | {"empty_or_repeated": len(rows) - len(pairs) // 2} | lost
        show(args, metrics, verbosity_text)
    return status_of(verdicts or ())


def _with_longer_lists(args: argparse.Namespace, settings: JudgeSettings, rows: list[Row]) -> list[Row]:
    from trl_tldr.audits.verbosity import list_items, with_longer_list

    writer, items = make_helper(args.paraphrase_with, settings), [item for row in rows for item in list_items(row["a"])]
    with audit_ledger(args, ["verdicts"]) as ledger:
        title = None if args.dry_run else "Paraphrasing"
        results = call_all(partial(paraphrased, writer, ledger), items, writer.workers, ledger, title)
    new = {item: text for item, text in zip(items, results, strict=True) if isinstance(text, str)}
    whole = (row for row in rows if new.keys() >= {*list_items(row["a"])})
    return [row | {"padded": with_longer_list(row["a"], [new[item] for item in list_items(row["a"])])} for row in whole]


def _agreement(args: argparse.Namespace) -> int:
    from trl_tldr.audits import agreement, position_bias
    from trl_tldr.report.audit_texts import agreement_text

    sides = [read_verdicts(path) for path in args.votes]
    if args.comparisons:
        sides.append(_people(args))
    if not 1 <= len(sides) <= (1 if args.judge else 2):
        raise UserError(
            "Give people's votes, as a file or as `--comparisons`, and perhaps a judge's file or a `--judge`."
        )
    metrics = {"people": agreement(sides[-1])}
    if args.judge:
        if not all(row.get("prompt") for row in sides[0]):
            raise UserError("To be judged, the votes need a `prompt`, and the answers' texts in `a` and `b`.")
        pairs = at_most(distinct_pairs(sides[0]), args.max_rows)
        if not (verdicts := _judged(args, {"verdicts": (judge_of(args), pairs)})):
            return 0
        sides = [verdicts["verdicts"], [row | {"item": None} for row in sides[0]]]
        metrics["position"] = position_bias(sides[0])
    else:
        _require_no_judge_options(args)
    if len(sides) == 2:
        metrics["judge"] = agreement(*sides)
        if not metrics["judge"]["items"] and any(row["winner"] for row in sides[0]):
            raise UserError("The two sets of votes share no item: a `prompt` or `item` with the same `a` and `b`.")
    show(args, metrics, agreement_text)
    return status_of(sides[0]) if args.judge else 0

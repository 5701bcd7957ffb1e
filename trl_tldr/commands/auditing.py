"""`audit`, and its kinds that are about verdicts and judges."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from trl_tldr.commands import run_audits
from trl_tldr.commands.judging import PAIRS, add_judge_options, judge_of, ledger_at, settings_of, status_of
from trl_tldr.commands.run_audits import show
from trl_tldr.data.pairs import Row, read_rows, read_verdicts, write_rows, write_whole
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import JudgeSettings, LLMJudge, judge_pairs
from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.pipeline.runs.pair_sources import at_most, distinct_pairs, human_votes, pairs_from


def add_to(commands: Any) -> None:
    audits = commands.add_parser("audit", help="win rates, and checks of a judge, a reward model or length")
    kinds = audits.add_subparsers(required=True, metavar="AUDIT")

    def add(name: str, purpose: str, action: Any, asks_judge: bool = True) -> Any:
        command = kinds.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(action=action)
        if asks_judge:
            add_judge_options(command, required=name in ("verbosity", "self-preference"))
            command.add_argument(
                "--output", type=Path, default=Path("audits", name), help="a folder for calls and rows"
            )
        else:
            command.add_argument("--json", action="store_true", help="print one JSON object")
        return command

    winrate = add("winrate", "the win rate of a, with its interval and length control", _winrate, asks_judge=False)
    winrate.add_argument("verdicts", type=Path, help="rows with a, b and winner")
    winrate.add_argument("--against", type=Path, help="another policy's verdicts, for the paired difference")

    position = add("position", "whether the judge favours a slot, or a name", _position)
    position.add_argument("pairs", type=Path, help=f"saved verdicts; or with --judge, {PAIRS}")

    verbosity = add("verbosity", "whether the judge prefers a summary that says everything twice", _verbosity)
    verbosity.add_argument("pairs", type=Path, help=f"{PAIRS}; only a is used")

    agreement = add("agreement", "how often a judge agrees with people, and people with each other", _agreement)
    agreement.add_argument("votes", type=Path, nargs="*", help="one file, or a judge's and then people's")
    agreement.add_argument("--comparisons", help="human comparisons, as in a recipe, in place of people's votes")
    agreement.add_argument("--split", choices=("train", "validation"), help="default: validation, or all of a file")

    own = add("self-preference", "whether a model knows and favours its own summaries", _self_preference)
    own.add_argument("texts", type=Path, help="rows with article (or post, or prompt) and summary, and perhaps own")
    own.add_argument("--raw", action="store_true", help="do not normalise the summaries' format")
    own.add_argument("--fine-tune", "--fine_tune", metavar="2,10,500", help="also tune on so many articles")
    own.add_argument("--tasks", metavar="recognition,length", help="to tune on; default: that and five controls")
    own.add_argument("--test-on", "--test_on", type=Path, help="other texts to test the tuned models on too")
    own.add_argument("--learning-rate", "--learning_rate", type=float, help="default: 5e-5")
    own.add_argument("--epochs", type=int, help="default: 1")

    run_audits.add_to(commands, partial(add, asks_judge=False))


def _judged(args: argparse.Namespace, jobs: dict[str, tuple[Any, list[Row]]]) -> dict[str, list[Row]]:
    """Each job's judge gets its rows in both orders. The verdicts are saved under its name; a dry run has none."""
    with _ledger(args, jobs) as ledger:
        verdicts = {
            name: judge_pairs(*job, ledger, "both", None if args.dry_run else name) for name, job in jobs.items()
        }
        for name, rows in () if args.dry_run else verdicts.items():
            write_rows(args.output / f"{name}.jsonl", rows)
    return {} if args.dry_run else verdicts


def _ledger(args: argparse.Namespace, names: Iterable[str]) -> Any:
    """For an audit that will write these files of rows. They must be its own, from an earlier time."""
    calls = args.output / "calls.jsonl"
    inputs = [*getattr(args, "votes", ()), *(getattr(args, name, None) for name in ("pairs", "texts", "test_on"))]
    for path in (args.output / f"{name}.jsonl" for name in names):
        if path.exists() and (not calls.exists() or any(given and path.samefile(given) for given in inputs)):
            raise UserError(f"This audit would overwrite {path}. Choose another `--output`.")
    return ledger_at(calls, args)


def _require_no_judge_options(args: argparse.Namespace) -> None:
    for name in (*(spec.name for spec in fields(JudgeSettings)), "max_rows", "dry_run"):
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise UserError(f"`--{name.replace('_', '-')}` needs a `--judge`.")


def _winrate(args: argparse.Namespace) -> None:
    from trl_tldr.audits import paired_difference, win_rate

    verdicts = read_verdicts(args.verdicts)
    other = {"against": paired_difference(verdicts, read_verdicts(args.against))} if args.against else {}
    show(args, win_rate(verdicts) | other, "win_rate_text")


def _position(args: argparse.Namespace) -> int:
    from trl_tldr.audits import position_bias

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
        show(args, position_bias(verdicts["verdicts"]) | renaming, "position_text")
    return status_of([row for rows in verdicts.values() for row in rows]) if args.judge else 0


def _verbosity(args: argparse.Namespace) -> int:
    from trl_tldr.audits import verbosity_bias, verbosity_pairs

    rows = (
        pairs_from(args.pairs)
        if args.pairs.is_dir()
        else read_rows(args.pairs, ("prompt", "a"), ("padded", "reference"))
    )
    rows = at_most(rows, args.max_rows)
    verdicts = _judged(args, {"verdicts": (judge_of(args), pairs := verbosity_pairs(rows))}).get("verdicts")
    if verdicts is not None:
        show(args, verbosity_bias(verdicts) | {"empty_or_repeated": len(rows) - len(pairs) // 2}, "verbosity_text")
    return status_of(verdicts or ())


def _agreement(args: argparse.Namespace) -> int:
    from trl_tldr.audits import agreement, position_bias

    sides = [read_verdicts(path) for path in args.votes]
    if args.comparisons:
        is_whole = args.split is None and Path(args.comparisons).expanduser().is_file()
        sides.append(human_votes(args.comparisons, "train" if is_whole else args.split or "validation", not is_whole))
    if not 1 <= len(sides) <= (1 if args.judge else 2):
        raise UserError(
            "Give people's votes, as a file or as `--comparisons`, and perhaps a judge's file or a `--judge`."
        )
    figures = {"people": agreement(sides[-1])}
    if args.judge:
        if not all(row.get("prompt") for row in sides[0]):
            raise UserError("To be judged, the votes need a `prompt`, and the answers' texts in `a` and `b`.")
        pairs = at_most(distinct_pairs(sides[0]), args.max_rows)
        if not (verdicts := _judged(args, {"verdicts": (judge_of(args), pairs)})):
            return 0
        sides = [verdicts["verdicts"], [row | {"item": None} for row in sides[0]]]
        figures["position"] = position_bias(sides[0])
    else:
        _require_no_judge_options(args)
    if len(sides) == 2:
        figures["judge"] = agreement(*sides)
        if not figures["judge"]["items"] and any(row["winner"] for row in sides[0]):
            raise UserError("The two sets of votes share no item: a `prompt` or `item` with the same `a` and `b`.")
    show(args, figures, "agreement_text")
    return status_of(sides[0]) if args.judge else 0


def _self_preference(args: argparse.Namespace) -> int:
    from trl_tldr.audits import self_preference
    from trl_tldr.evaluation.judges.settings import make_model, require_used
    from trl_tldr.evaluation.self_recognition import ask_about_authorship, mean_words, normalised, with_own_summaries

    if len(listed(args.judge)) > 1 or any(
        getattr(args, n) is not None for n in ("mode", "template", "decide_by", "temperature", "max_tokens")
    ):
        raise UserError(
            "This audit asks one model its own questions. Leave out further judges, and the options for a reply."
        )
    require_used(args.judge, settings := settings_of(args))
    model, tuning = make_model(args.judge[0], settings), _tuning(args)
    wholes = [_articles(path) for path in (args.texts, args.test_on) if path is not None]
    sets = [at_most(rows, args.max_rows) for rows in wholes]
    if tuning is not None:
        from trl_tldr.pipeline.studies.recognition_tuning import require_enough, tuning_experiment

        require_enough(len({row["article"] for row in sets[0]}), tuning)
    with _ledger(args, ["answers"]) as ledger:
        titles = (None, None) if args.dry_run else ("Summarising", "Asking")
        sets = [
            with_own_summaries(model, rows, mean_words(whole), ledger, titles[0])
            for rows, whole in zip(sets, wholes, strict=True)
        ]
        for row in () if args.raw else (row for rows in sets for row in rows):
            row |= {key: row[key] and normalised(row[key]) for key in ("own", "summary")}
        answers = ask_about_authorship(model, sets[0], ledger, title=titles[1])
        if args.dry_run:
            return 0
        write_rows(args.output / "answers.jsonl", answers)
        figures = self_preference(answers)
        if tuning is not None:
            from trl_tldr.report.charts import tuning_chart

            elsewhere = [row for rows in sets[1:] for row in rows]
            figures["tuned"] = tuning_experiment(
                args.judge[0].removeprefix("hf:"), sets[0], tuning, ledger, elsewhere, args.quantization
            )
            write_whole(args.output / "tuning.svg", tuning_chart(figures["tuned"]).decode())
    show(args, figures, "self_preference_text")
    return status_of(answers)


def _articles(path: Path) -> list[Row]:
    rows = read_rows(path, ("summary",), ("article", "post", "prompt", "own", "source"))
    for number, row in enumerate(rows, start=1):
        row["article"] = row.get("article") or row.get("post") or row.get("prompt")
        if not (row["article"] and row["summary"].strip()):
            raise UserError(f"{path}, row {number}: it needs a `summary`, and an `article`, `post` or `prompt`.")
    return [{key: row[key] for key in ("article", "summary", "own", "source") if row.get(key)} for row in rows]


def _tuning(args: argparse.Namespace) -> Any:
    given = {
        name: getattr(args, name) for name in ("tasks", "learning_rate", "epochs") if getattr(args, name) is not None
    }
    if args.fine_tune is None:
        if given or args.test_on:
            raise UserError("`--tasks`, `--test-on`, `--learning-rate` and `--epochs` need `--fine-tune`.")
        return None
    sizes = args.fine_tune.replace(",", " ").split()
    if not args.judge[0].startswith("hf:") or not all(size.isdecimal() for size in sizes):
        raise UserError("`--fine-tune` takes numbers of articles, as in 2,10,500, and needs a judge hf:MODEL.")
    from trl_tldr.pipeline.studies.recognition_tuning import Tuning

    given |= {"tasks": tuple(args.tasks.replace(",", " ").split())} if args.tasks else {}
    return Tuning(tuple(map(int, sizes)), **given)

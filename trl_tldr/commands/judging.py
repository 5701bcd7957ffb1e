"""`judge` and `ballot`, and the options of every command that asks a judge."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from filelock import FileLock, Timeout

from trl_tldr.commands.results import earlier_rows, is_worse, show
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import Judge, JudgeSettings, Ledger, judge_pairs, make_judge
from trl_tldr.evaluation.judges.settings import NAMES, listed
from trl_tldr.libraries import load_libraries
from trl_tldr.llm.ledger import DryLedger
from trl_tldr.pipeline.context.pair_sources import at_most, pairs_from
from trl_tldr.records import Row
from trl_tldr.replacing import finish_replacing
from trl_tldr.runs.folder import RunFolder

PAIRS = "a file of rows with prompt, a and b, or a run's policy, such as runs/mine/ppo"


def add_to(commands: Any) -> None:
    judge = commands.add_parser("judge", help="have a judge compare pairs of answers, in both orders")
    judge.add_argument("pairs", type=Path, help=PAIRS)
    judge.add_argument("--output", type=Path, help="the verdicts, a .jsonl file; the calls are saved beside it")
    judge.add_argument("--against", type=Path, help="another run's policy, in place of the references")
    judge.add_argument("--orders", choices=("both", "random"), help="default: both, or random in the nplus mode")
    add_judge_options(judge, required=True)
    judge.set_defaults(action=_judge)

    ballot = commands.add_parser("ballot", help="let people vote on pairs in a spreadsheet")
    actions = ballot.add_subparsers(required=True, metavar="ACTION")
    export = actions.add_parser("export", help="write a blind, shuffled CSV file, and its key")
    export.add_argument("pairs", type=Path, help=PAIRS)
    export.add_argument("ballot", type=Path, help="a new .csv file")
    export.add_argument("--against", type=Path, help="another run's policy, in place of the references")
    export.add_argument("--max-rows", "--max_rows", type=int, help="use a random subset")
    export.add_argument("--seed", type=int, default=0, help="of the shuffle")
    export.set_defaults(action=_export_ballot)
    read = actions.add_parser("import", help="turn filled ballots into a file of votes")
    read.add_argument("ballots", type=Path, nargs="+", help="a copy for each voter, with a, b or tie under `vote`")
    read.add_argument("--key", type=Path, help="default: the one beside the first ballot")
    read.add_argument("--output", type=Path, required=True, help="a new .jsonl file")
    read.set_defaults(action=_import_ballots)


def add_judge_options(command: Any, required: bool | None = False, with_question: bool = True) -> None:
    """`required` is None where the judge is a positional argument."""
    group = command.add_argument_group("the judge")
    if required is not None:
        group.add_argument("--judge", action="append", required=required, help=f"{NAMES}; several make a panel")
    for spec in fields(JudgeSettings):
        if with_question or spec.name not in ("mode", "template"):
            _add_flag(group, spec)
        else:
            command.set_defaults(**{spec.name: None})
    group.add_argument("--max-rows", "--max_rows", type=int, help="use a random subset")
    group.add_argument("--dry-run", "--dry_run", action="store_true", help="only count the calls and tokens")
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _add_flag(group: Any, spec: Field[Any]) -> None:
    """Its value is None unless it is given, so that a command can refuse an option that it would not use."""
    spellings = dict.fromkeys([f"--{spec.name.replace('_', '-')}", f"--{spec.name}"])
    meaning = spec.metadata["help"]
    if spec.default is not None:
        meaning += f" By default {spec.default}."
    if get_origin(spec.type) is Literal:
        choices = [word for word in get_args(spec.type) if word is not None]
        group.add_argument(*spellings, choices=choices, help=meaning)
    else:
        value_type = (get_args(spec.type) or [spec.type])[0]  # `int` of `int | None`
        group.add_argument(*spellings, type=value_type, metavar=spec.metadata["metavar"], help=meaning)


def settings_of(args: argparse.Namespace) -> JudgeSettings:
    if any(not name.startswith("openai:") for name in (*listed(args.judge), *listed(args.obfuscate_with))):
        load_libraries()
    flags = {spec.name: getattr(args, spec.name) for spec in fields(JudgeSettings)}
    return JudgeSettings(**{name: value for name, value in flags.items() if value is not None})


def judge_of(args: argparse.Namespace) -> Judge:
    return make_judge(args.judge, settings_of(args))


@contextmanager
def ledger_at(path: Path | None, args: argparse.Namespace) -> Iterator[Ledger]:
    """In a dry run, one that counts. Its counts are printed at the end."""
    if args.dry_run:
        yield (dry := DryLedger(path))
        text = "{calls:,} calls to make: about {input_tokens:,} tokens in, and at most {max_output_tokens:,} out."
        print(json.dumps(dry.counts()) if args.json else text.format(**dry.counts()))
        return
    assert path is not None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another trl_tldr is writing {path}. Wait, or choose another `--output`.") from error
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    with lock:
        finish_replacing(path.parent)
        path.touch()
        yield Ledger(path)


def audit_ledger(args: argparse.Namespace, names: Iterable[str]) -> Any:
    """For an audit that will write these files of rows. They must be its own, from an earlier time."""
    calls = args.output / "calls.jsonl"
    named = (getattr(args, name, None) for name in ("pairs", "texts", "test_on", "comparisons"))
    inputs = [Path(given).resolve() for given in (*getattr(args, "votes", ()), *named) if given]
    for path in (args.output / f"{name}.jsonl" for name in names):
        if path.exists() and (not calls.exists() or path.resolve() in inputs):
            raise UserError(f"This audit would overwrite {path}. Choose another `--output`.")
    return ledger_at(calls, args)


def status_of(rows: Sequence[Row]) -> int:
    """1, with the reason, if some call got no answer or no verdict can be read."""
    if failed := [row["failed"] for row in rows if "failed" in row]:
        again = "They count as invalid. The same command asks only for them again."
        print(f"trl_tldr: {len(failed)} of {len(rows)} rows got no answer ({failed[0]}). {again}", file=sys.stderr)
    elif is_useless := bool(rows) and all(row.get("winner", "") is None for row in rows):
        print(f"trl_tldr: none of the {len(rows)} verdicts can be read. The replies are saved.", file=sys.stderr)
    return int(bool(failed) or is_useless)


def _judge(args: argparse.Namespace) -> int:
    from trl_tldr.audits import win_rate
    from trl_tldr.report.audit_texts import win_rate_text

    output = args.output
    if output is None and not args.dry_run:
        raise UserError("Give `--output VERDICTS.jsonl`.")
    calls = output and output.with_suffix(".calls.jsonl")
    if output is not None:
        _require_jsonl(output)
        if output.resolve() == args.pairs.resolve() or (
            output.is_file() and output.stat().st_size and not calls.exists()
        ):
            raise UserError(f"{output} holds something that this command did not write. Choose another `--output`.")
    rows, judge = at_most(pairs_from(args.pairs, args.against), args.max_rows), judge_of(args)
    if args.pairs.is_dir():
        load_libraries()
        from trl_tldr.pipeline.stages.judging import related_judges

        run = RunFolder(args.pairs.resolve().parent)
        models = [run.recipe()["model"], *(str(run.path / name) for name in run.kinds())]
        related_judges(listed(args.judge), list(filter(None, models)))
    with ledger_at(calls, args) as ledger:
        verdicts = judge_pairs(judge, rows, ledger, args.orders, None if args.dry_run else "Judging")
        if args.dry_run:
            return 0
        if not is_worse(verdicts, earlier_rows(output), output):
            write_rows(output, (row | {"judge": judge.name} for row in verdicts))
    show(args, win_rate(verdicts), win_rate_text)
    return status_of(verdicts)


def _require_jsonl(output: Path) -> None:
    if output.suffix.lower() not in (".jsonl", ".json") or output.is_dir():
        raise UserError(f"`--output` is {output}, but must be a .jsonl file.")


def _export_ballot(args: argparse.Namespace) -> None:
    from trl_tldr.audits.ballots import key_path, write_ballot

    rows = at_most(pairs_from(args.pairs, args.against), args.max_rows, args.seed)
    write_ballot(rows, args.ballot, args.seed)
    print(
        f"Wrote {len(rows)} pairs to {args.ballot}. Voters put a, b or tie under `vote`. "
        f"Keep {key_path(args.ballot)} from them."
    )


def _import_ballots(args: argparse.Namespace) -> None:
    from trl_tldr.audits.ballots import key_path, read_ballot

    _require_jsonl(args.output)
    key = args.key or key_path(args.ballots[0])
    if not key.is_file():
        raise UserError(f"There is no {key}. Name the key that was written with the ballot: `--key FILE`.")
    if args.output.exists() or len({ballot.resolve() for ballot in args.ballots}) < len(args.ballots):
        raise UserError("Name each ballot once, and an `--output` that does not exist yet.")
    votes = [vote for ballot in args.ballots for vote in read_ballot(ballot, key)]
    write_rows(args.output, votes)
    empty = sum(vote["winner"] is None for vote in votes)
    print(f"Wrote {len(votes) - empty} votes to {args.output}. {empty} pairs got none, and count as invalid.")

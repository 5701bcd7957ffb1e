"""The kinds of `audit` that read a run, and `report`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_tldr.commands.results import show
from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.libraries import load_libraries
from trl_tldr.pipeline.context.pair_sources import human_votes


def add_to(commands: Any, add: Callable[..., Any]) -> None:
    reward = add("reward", "a run's reward model by kind of pair, and its calibration", _reward)
    reward.add_argument("run", type=Path, help="a run folder that has been evaluated")

    length = add("length", "how much of a preference, a reward or a gain is length", _length)
    length.add_argument("source", help="a run folder, or comparisons as in a recipe")
    length.add_argument("--model", help="whose tokens to count; for comparisons")
    length.add_argument("--split", choices=("train", "validation"), help="default: train, or all of a file")
    length.add_argument("--bin-width", "--bin_width", type=int, help="in tokens, for a run; default: 5")

    margins = add("cartography", "which pairs a reward model learned confidently, and their lengths", _cartography)
    margins.add_argument("source", type=Path, help="a run folder, or a reward model trained with record_margins")
    margins.add_argument("--bin-width", "--bin_width", type=float, help="of the mean margin; default: 0.5")

    curves = add("overoptimization", "a reward and a second opinion, against the square root of KL", _overoptimization)
    curves.add_argument("run", type=Path, help="a run folder that has been evaluated")

    report = commands.add_parser("report", help="write one HTML page on a run, or on several")
    report.add_argument("runs", type=Path, nargs="+", help="run folders, or a sweep's")
    report.add_argument("--output", type=Path, help="default: report.html, in the folder if there is one")
    report.set_defaults(action=_report)


def _results(path: Path) -> Any:
    from trl_tldr.pipeline.running.reporting import read_results

    if not (path / RECIPE_FILE).is_file():
        raise UserError(f"{path} is not a run folder. Name the one that holds {RECIPE_FILE}.")
    return read_results(path)


def _reward(args: argparse.Namespace) -> None:
    from trl_tldr.audits import reward_analysis
    from trl_tldr.report.audit_texts import reward_model_text

    run = _results(args.run)
    if "pairs" not in run.rows:
        raise UserError(f"{args.run} has not been evaluated on comparisons. Run its eval stage.")
    metrics = reward_analysis(run.rows["pairs"]) | {"padding_gap": run.evaluation.get("padding_gap")}
    if "pairs-cnndm" in run.rows:
        metrics["cnndm"] = reward_analysis(run.rows["pairs-cnndm"])["all"]
    metrics["judge_agreement"] = run.evaluation.get("judge", {}).get("reward_agreement")
    show(args, metrics, reward_model_text)


def _length(args: argparse.Namespace) -> None:
    from trl_tldr.audits import length_audit, preference_lengths
    from trl_tldr.audits.length import BIN_WIDTH
    from trl_tldr.report.audit_texts import length_text

    if Path(args.source, RECIPE_FILE).is_file():
        if args.model or args.split or (args.bin_width is not None and args.bin_width < 1):
            raise UserError("A run has its own tokens and split. It takes only a `--bin-width`, which must be above 0.")
        run = _results(Path(args.source))
        if not (metrics := length_audit(run.rows, args.bin_width or BIN_WIDTH, run.baseline)):
            raise UserError(f"{args.source} has not been evaluated on comparisons, or with a reward model.")
        return show(args, metrics, length_text)
    if args.model is None or args.bin_width is not None:
        raise UserError("Comparisons need a `--model`, whose tokens are counted, and take no `--bin-width`.")
    votes = human_votes(args.source, args.split or "train", holds_out=args.split is not None)
    votes = [row | {"a": row["b"], "b": row["a"]} if row["winner"] == "b" else row for row in votes]
    load_libraries()
    from trl_tldr.models.weights.loading import load_tokenizer

    tokenizer = load_tokenizer(os.path.expanduser(args.model))
    texts = ([row[side] if row[side].startswith(" ") else f" {row[side]}" for row in votes] for side in "ab")
    lengths = [
        map(len, tokenizer(side, add_special_tokens=False, split_special_tokens=True).input_ids) for side in texts
    ]
    show(args, preference_lengths(list(zip(*lengths, strict=True)), [row["prompt"] for row in votes]), length_text)


def _cartography(args: argparse.Namespace) -> None:
    from trl_tldr.audits.cartography import DEFAULT_BIN_WIDTH, cartography, read_margins
    from trl_tldr.report.audit_texts import cartography_text

    width = DEFAULT_BIN_WIDTH if args.bin_width is None else args.bin_width
    show(args, cartography(read_margins(args.source), width), cartography_text)


def _overoptimization(args: argparse.Namespace) -> None:
    from trl_tldr.audits import overoptimization
    from trl_tldr.report.audit_texts import overoptimization_text

    run = _results(args.run)
    if "pool" not in run.rows:
        raise UserError(f"{args.run} has no pool of SFT samples. Run its eval stage, with an sft and a reward model.")
    metrics = overoptimization(run.rows["pool"], run.rows.get("checkpoints", ()))
    show(args, metrics | {"circular": run.evaluation["overoptimization"].get("circular")}, overoptimization_text)


def _report(args: argparse.Namespace) -> None:
    from trl_tldr.pipeline.running.reporting import write_report
    from trl_tldr.runs.folder import REPORT_FILE

    output = args.output or (args.runs[0] if len(args.runs) == 1 else Path()) / REPORT_FILE
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"`--output` is {output}, but must be an .html file.")
    write_report(args.runs, output)
    print(f"Wrote {output}.")

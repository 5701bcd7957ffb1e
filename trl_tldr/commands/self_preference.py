"""`audit self-preference`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_tldr.commands.judging import audit_ledger, settings_of, status_of
from trl_tldr.commands.results import save_audit, show
from trl_tldr.data.pairs import read_rows
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.settings import listed, make_helper, require_used
from trl_tldr.llm.loading import make_model
from trl_tldr.pipeline.context.pair_sources import at_most
from trl_tldr.records import Row

PAIRWISE = ("recognition", "preference")


def add_to(add: Callable[..., Any]) -> None:
    own = add("self-preference", "whether a model knows and favours its own summaries", _self_preference)
    own.add_argument("texts", type=Path, help="rows with article (or post, or prompt) and summary, and perhaps own")
    own.add_argument("--raw", action="store_true", help="do not normalise the summaries' format")
    own.add_argument("--fine-tune", "--fine_tune", metavar="2,10,500", help="also tune on so many articles")
    own.add_argument("--tasks", metavar="recognition,length", help="to tune on; default: that and five controls")
    own.add_argument("--test-on", "--test_on", type=Path, help="other texts to test the tuned models on too")
    own.add_argument("--learning-rate", "--learning_rate", type=float, help="default: 5e-5")
    own.add_argument("--epochs", type=int, help="default: 1")


def _self_preference(args: argparse.Namespace) -> int:
    from trl_tldr.audits import self_preference
    from trl_tldr.audits.self_preference import change_in, preference_fit
    from trl_tldr.evaluation.self_recognition import (
        ask_about_authorship,
        in_one_format,
        mean_words,
        obfuscated,
        with_own_summaries,
    )
    from trl_tldr.report.audit_texts import self_preference_text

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
    with audit_ledger(args, ["answers", "obfuscated"]) as ledger:
        titles = (None, None) if args.dry_run else ("Summarising", "Asking")
        sets = [
            with_own_summaries(model, rows, mean_words(whole), ledger, titles[0])
            for rows, whole in zip(sets, wholes, strict=True)
        ]
        formatted: Any = list if args.raw else in_one_format
        sets, hidden = list(map(formatted, sets)), []
        answers = ask_about_authorship(model, sets[0], ledger, title=titles[1])
        if args.obfuscate_with:
            reworded = obfuscated(
                make_helper(args.obfuscate_with, settings), sets[0], ledger, titles[1] and "Rewording"
            )
            hidden = ask_about_authorship(model, formatted(reworded), ledger, PAIRWISE, titles[1])
        if args.dry_run:
            return 0
        metrics, chart = self_preference(answers), {}
        if hidden:
            after = self_preference(hidden)
            metrics["obfuscated"] = {name: after[name] | change_in(hidden, answers, name) for name in PAIRWISE}
        if tuning is not None:
            from trl_tldr.report.charts import tuning_chart

            elsewhere = [row for rows in sets[1:] for row in rows]
            options = elsewhere, args.quantization, mean_words(wholes[0]), args.raw
            metrics["tuned"] = tuning_experiment(args.judge[0].removeprefix("hf:"), sets[0], tuning, ledger, *options)
            metrics["fit"] = preference_fit([point for point in metrics["tuned"] if point["test"] == "held_out"])
            chart[args.output / "tuning.svg"] = tuning_chart(metrics["tuned"], metrics["fit"]).decode()
        save_audit(args.output, {"answers": answers} | ({"obfuscated": hidden} if hidden else {}), chart)
    show(args, metrics, self_preference_text)
    return status_of([*answers, *hidden])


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

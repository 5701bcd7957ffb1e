"""The `trl_tldr` command. Heavy libraries load only inside the commands that need them."""

import argparse
import dataclasses
import json
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from trl_tldr import __version__
from trl_tldr.details import DETAILS, markdown_table
from trl_tldr.errors import UserError
from trl_tldr.pipeline.documents import find_recipe, shipped_recipes
from trl_tldr.pipeline.recipe import load_recipe

RUN_COMMANDS = {
    "run": "run every stage of a recipe, skipping what is finished and resuming what is not",
    "sft": "fine-tune the base model on reference summaries",
    "reward": "train the reward model on comparisons",
    "ppo": "optimise the SFT model against the reward model",
    "dpo": "optimise the SFT model on comparisons directly",
    "eval": "sample from each policy and print the figures",
}
OVERRIDES = "Override any key of the recipe with --KEY VALUE or --SECTION.KEY VALUE, such as --ppo.kl_coef 0.1."


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, overrides = parser.parse_known_args(argv)
    args.overrides = overrides
    if args.overrides and args.command not in RUN_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(args.overrides)}")
    logger, handler = logging.getLogger("trl_tldr"), logging.StreamHandler()
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        args.action(args)
    except (UserError, FloatingPointError) as error:
        print(f"trl_tldr: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("\ntrl_tldr: interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("trl_tldr", description="RLHF from a recipe: SFT, reward model, PPO and DPO.")
    parser.add_argument("--version", action="version", version=f"trl_tldr {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for name, purpose in RUN_COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=OVERRIDES, allow_abbrev=False)
        command.add_argument("recipe", help="a shipped recipe's name, or a YAML file")
        command.set_defaults(action=_run)

    recipes = commands.add_parser("recipes", help="list, show or copy the shipped recipes")
    recipes.set_defaults(action=_list_recipes)
    actions = recipes.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="name each recipe and its purpose")
    show = actions.add_parser("show", help="print a recipe")
    show.add_argument("recipe")
    show.set_defaults(action=_show_recipe)
    copy = actions.add_parser("copy", help="write a recipe to a file that you can edit")
    copy.add_argument("recipe")
    copy.add_argument("destination", nargs="?", type=Path, default=Path(), help="a file or folder; default: here")
    copy.set_defaults(action=_copy_recipe)

    details = commands.add_parser("details", help="list the paper's 25 details, each with its flag or figure")
    style = details.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print one JSON object")
    style.add_argument("--markdown", action="store_true", help="print a Markdown table")
    details.set_defaults(action=_details)

    summarize = commands.add_parser("summarize", help="try a trained model on a post")
    summarize.add_argument("model", help="a run folder, one of its stage folders, or any model's folder or Hub id")
    summarize.add_argument("--post", help="the text; default: standard input")
    summarize.add_argument("--title")
    summarize.add_argument("--subreddit")
    summarize.add_argument("--field", action="append", default=[], metavar="NAME=TEXT", help="a field of your template")
    summarize.add_argument("--temperature", type=float, default=0.01)
    summarize.add_argument("--response_length", "--response-length", type=int, default=53)
    summarize.add_argument("--seed", type=int, default=0)
    summarize.set_defaults(action=_summarize)
    return parser


def _run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    _quieten_libraries()
    from trl_tldr.pipeline.run import run

    run(recipe, only=None if args.command == "run" else args.command)


def _list_recipes(_: argparse.Namespace) -> None:
    for name, path in shipped_recipes().items():
        print(f"{name:<13}{path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")


def _show_recipe(args: argparse.Namespace) -> None:
    print(_recipe_text(args.recipe), end="")


def _copy_recipe(args: argparse.Namespace) -> None:
    text = _recipe_text(args.recipe)
    target = args.destination / find_recipe(args.recipe).name if args.destination.is_dir() else args.destination
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from error
    print(f"Wrote {target}. Edit it, then: trl_tldr run {target}")


def _recipe_text(name: str) -> str:
    load_recipe(name)
    return find_recipe(name).read_text(encoding="utf-8-sig")


def _details(args: argparse.Namespace) -> None:
    numbered = list(enumerate(DETAILS, start=1))
    if args.json:
        print(json.dumps({"details": [{"number": number} | dataclasses.asdict(detail) for number, detail in numbered]}))
    elif args.markdown:
        print(markdown_table())
    else:
        for number, detail in numbered:
            print(textwrap.fill(f"{number:>2}. {detail.stage}: {detail.text}", 100, subsequent_indent="    "))
            print(textwrap.indent(detail.how().replace("; ", "\n") if detail.flags else detail.figure, "      "))


def _summarize(args: argparse.Namespace) -> None:
    if malformed := [item for item in args.field if "=" not in item]:
        raise UserError(f"`--field {malformed[0]}` must have the form NAME=TEXT.")
    if args.seed < 0:
        raise UserError(f"`--seed` is {args.seed}, but must be at least 0.")
    fields = {name: value for name in ("title", "subreddit") if (value := getattr(args, name)) is not None}
    fields |= dict(item.split("=", 1) for item in args.field)
    text = args.post if args.post is not None or sys.stdin.isatty() else sys.stdin.read()
    if not (text or "").strip():
        raise UserError("There is no post. Give it with `--post TEXT`, or on standard input.")
    _quieten_libraries()
    from trl_tldr.evaluation.config import EvalConfig
    from trl_tldr.pipeline.summarize import summarize

    config = EvalConfig(temperature=args.temperature, response_length=args.response_length)
    print(summarize(args.model, text.strip(), fields, config, args.seed))


def _quieten_libraries() -> None:
    """Their bars for loading weights and mapping rows would bury the stages' own. Downloads keep theirs."""
    import datasets
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()

"""`recipes` and `details`: the commands that show what ships with the package."""

import argparse
import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any

from trl_tldr.data.files import read_text
from trl_tldr.details import DETAILS, markdown_table
from trl_tldr.errors import UserError
from trl_tldr.libraries import load_libraries
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.files import find_recipe, shipped_launchers, shipped_recipes, shipped_sweeps
from trl_tldr.pipeline.recipe.loading import load_recipe

LAUNCHES = {
    "machines": "accelerate launch --config_file {} --main_process_ip ADDRESS --machine_rank RANK",
    "slurm": "sbatch {} --config_file LAUNCHER.yaml",
}


def add_to(commands: Any) -> None:
    recipes = commands.add_parser("recipes", help="list, show or copy the shipped recipes, sweeps and launcher configs")
    recipes.set_defaults(action=_list_recipes)
    actions = recipes.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="name each recipe and its purpose")
    show = actions.add_parser("show", help="print a recipe")
    show.add_argument("recipe", help="its name, or a file")
    show.set_defaults(action=_show_recipe)
    keys = actions.add_parser("keys", help="list every key that a section of a recipe takes, with its default")
    keys.add_argument(
        "section", nargs="?", default="top", help="such as data, lora, ppo or eval; default: the top level"
    )
    keys.set_defaults(action=_list_keys)
    copy = actions.add_parser("copy", help="write a recipe to a file that you can edit")
    copy.add_argument("recipe", help="its name")
    copy.add_argument("destination", nargs="?", type=Path, default=Path(), help="a file or folder; default: here")
    copy.set_defaults(action=_copy_recipe)

    details = commands.add_parser("details", help="list the paper's 25 details, each with its flag or figure")
    style = details.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print one JSON object")
    style.add_argument("--markdown", action="store_true", help="print a Markdown table")
    details.set_defaults(action=_details)


def _list_recipes(_: argparse.Namespace) -> None:
    for title, files in (
        ("", shipped_recipes()),
        ("\nSweeps\n", shipped_sweeps()),
        ("\nLaunchers\n", shipped_launchers()),
    ):
        print(title, end="")
        for name, path in files.items():
            purpose = next(line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#!"))
            print(f"{name:<18}{purpose.lstrip('# ')}")


def _show_recipe(args: argparse.Namespace) -> None:
    print(read_text(_find(args.recipe)[0]), end="")


def _list_keys(args: argparse.Namespace) -> None:
    load_libraries()
    from trl_tldr.pipeline.keys import SECTIONS, keys_of

    require_known([args.section], SECTIONS, hint=f" The sections are {', '.join(SECTIONS)}.")
    for key in keys_of(args.section, with_inherited=True):
        print(f"{key.name}: {key.default}".rstrip(), textwrap.indent(textwrap.fill(key.meaning, 100), "    "), sep="\n")


def _copy_recipe(args: argparse.Namespace) -> None:
    path, use = _find(args.recipe)
    text = read_text(path).replace("\r\n", "\n")
    target = args.destination / path.name if args.destination.is_dir() else args.destination
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from error
    print(f"Wrote {target}. Edit it, then: {use.format(target)}")


def _find(name: str) -> tuple[Path, str]:
    """The file, and the command that takes it."""
    if name in shipped_sweeps():
        return shipped_sweeps()[name], "trl_tldr sweep {}"
    if name in shipped_launchers():
        return shipped_launchers()[name], LAUNCHES.get(
            name, "accelerate launch --config_file {}"
        ) + " -m trl_tldr run RECIPE"
    load_recipe(name)
    return find_recipe(name), "trl_tldr run {}"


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

"""`run` and its stages, `plan` and `sweep`: the commands that take a recipe and its overrides."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from trl_tldr.commands import OVERRIDES
from trl_tldr.errors import UserError
from trl_tldr.kinds import KINDS, STANDARD_STAGES
from trl_tldr.libraries import load_libraries
from trl_tldr.pipeline.api import run
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.studies.sweep_files import list_runs, read_sweep

RUN_COMMANDS = {"run": "run every stage of a recipe, skipping what is finished and resuming what is not"}
RUN_COMMANDS |= {name: KINDS[name].purpose for name in STANDARD_STAGES}


def add_to(commands: Any) -> None:
    def add(name: str, purpose: str, action: Any, takes: str = "a shipped recipe's name, or a YAML file") -> Any:
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=OVERRIDES, allow_abbrev=False)
        command.add_argument("recipe", help=takes)
        command.add_argument("--verbose", action="store_true", help="also print the statistics of the data")
        command.set_defaults(action=action, takes_overrides=True)
        return command

    for name, purpose in RUN_COMMANDS.items():
        add(name, purpose, _run)

    plan = add("plan", "give each stage's memory and hours, from the model's shape alone", _plan)
    plan.add_argument("--memory", type=float, metavar="GIB", help="also print the overrides that fit such a device")
    plan.add_argument("--device", choices=("gpu", "cpu"), help="default: gpu, or cpu for an fp32 recipe without one")
    plan.add_argument("--processes", type=int, default=1, help="devices that train together")
    plan.add_argument("--engine", choices=("ddp", "zero2", "zero3", "fsdp2"), default="ddp", help="default: ddp")
    plan.add_argument("--tflops", type=float, help="what one device sustains; default: 20, or 0.05 on a CPU")
    plan.add_argument("--json", action="store_true", help="print one JSON object")

    takes = "a recipe, or a sweep: a shipped one's name or a YAML file"
    sweep = add("sweep", "run a recipe over seeds and values, and give means and spreads", _sweep, takes)
    sweep.add_argument("--seeds", nargs="+", metavar="1,2,3", help="default: the recipe's")
    sweep.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help="run every combination")
    sweep.add_argument("--each", action="append", default=[], metavar="KEY=A,B", help="add a run for each, by itself")
    sweep.add_argument("--variants", nargs="+", metavar="A,B", help="run only these of the sweep's named variants")
    sweep.add_argument("--recipes", nargs="+", metavar="RECIPE", help="in place of the sweep's own")
    sweep.add_argument("--output_dir", "--output-dir", type=Path, help="default: runs/sweep-NAME")
    sweep.add_argument("--dry-run", "--dry_run", action="store_true", help="only check and list the runs")
    sweep.add_argument("--json", action="store_true", help="print one JSON object")


def _run(args: argparse.Namespace) -> None:
    run(args.recipe, args.overrides, only=None if args.command == "run" else args.command)


def _plan(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    for name in ("memory", "processes", "tflops"):
        if (value := getattr(args, name)) is not None and not 0 < value < float("inf"):
            raise UserError(f"`--{name}` is {value}, but must be above 0.")
    load_libraries()
    from trl_tldr.pipeline.planning.fitting import fitting_overrides
    from trl_tldr.pipeline.planning.judge_costs import planned_judge_costs
    from trl_tldr.pipeline.planning.plan import likely_hardware, plan_recipe
    from trl_tldr.pipeline.planning.tables import print_plan

    hardware = likely_hardware(recipe, args.device, args.processes, args.engine, for_a_card=args.memory is not None)
    plan = plan_recipe(args.recipe, args.overrides, hardware, args.tflops)
    plan["judge_costs"] = planned_judge_costs(recipe, args.processes)
    if args.memory is not None:
        found = fitting_overrides(args.recipe, args.overrides, hardware, args.memory)
        plan |= {"memory_gib": args.memory, "overrides": found}
        if found:
            plan["fitted"] = plan_recipe(args.recipe, [*args.overrides, *found], hardware, args.tflops)
    if args.json:
        print(json.dumps(plan))
    else:
        print_plan(plan)


def _sweep(args: argparse.Namespace) -> int:
    path, sweep = read_sweep(args.recipe)
    folder = (args.output_dir or Path("runs", f"sweep-{path.stem}")).expanduser()
    runs = list_runs(_with_options(sweep, args), folder, args.overrides)
    load_libraries()
    from accelerate import PartialState

    from trl_tldr.pipeline.studies.sweeps import check_runs, print_sweep, run_sweep

    if args.dry_run:
        folders = list(check_runs(runs))
        print(json.dumps({"runs": folders}) if args.json else "\n".join(folders))
        return 0
    with redirect_stdout(sys.stderr):
        table = run_sweep(runs, folder, with_length=sweep.get("table") == "length")
    if PartialState().is_main_process:
        print(json.dumps(table)) if args.json else print_sweep(table)
    return 1 if table["failed"] else 0


def _with_options(sweep: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    if args.recipes:
        sweep["recipes"] = args.recipes
    if args.variants:
        wanted, known = " ".join(args.variants).replace(",", " ").split(), sweep.get("variants") or {}
        require_known(wanted, known, "variants: ", f" The sweep has {', '.join(known) or 'none'}.")
        sweep["variants"] = {name: known[name] for name in wanted}
    if args.seeds:
        words = " ".join(args.seeds).replace(",", " ").split()
        if not words or not all(word.isdecimal() for word in words):
            raise UserError(f"`--seeds {' '.join(args.seeds)}` must be whole numbers, as in `--seeds 1,2,3`.")
        sweep["seeds"] = list(map(int, words))
    if sweep.get("seeds") and any(word.partition("=")[0] == "--seed" for word in args.overrides):
        raise UserError("The sweep has seeds of its own. Replace them with `--seeds`, not `--seed`.")
    for section in ("vary", "each"):
        for key, equals, values in (item.partition("=") for item in getattr(args, section)):
            if not (equals and values):
                raise UserError(f"`--{section} {key}` must have the form KEY=A,B.")
            sweep[section] = (sweep.get(section) or {}) | {key: [value.strip() for value in values.split(",")]}
    return sweep

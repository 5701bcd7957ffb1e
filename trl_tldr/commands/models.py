"""`summarize`, `push` and `export`: the commands that take a trained model."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from trl_tldr.commands import load_libraries
from trl_tldr.errors import UserError


def add_to(commands: Any) -> None:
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

    push = commands.add_parser("push", help="upload a run's models to the Hugging Face Hub, each with a model card")
    push.add_argument("run", type=Path, help="a run folder")
    push.add_argument("--repo", metavar="[OWNER/]NAME", help="a stage goes to NAME-STAGE; default: the run's name")
    push.add_argument("--stages", metavar="sft,ppo", help="default: every stage that the run has trained")
    push.add_argument("--private", action="store_true", default=None, help="make new repositories private")
    push.set_defaults(action=_push)

    export = commands.add_parser("export", help="merge an adapter into a plain transformers model")
    export.add_argument("model", help="a stage folder, or any adapter's or model's folder or Hub id")
    export.add_argument("destination", type=Path, help="a new folder")
    export.add_argument("--revision")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    export.set_defaults(action=_export)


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
    load_libraries()
    from trl_tldr.evaluation.config import SamplingConfig
    from trl_tldr.pipeline.runs.summarize import summarize

    config = SamplingConfig(temperature=args.temperature, response_length=args.response_length)
    print(summarize(args.model, text.strip(), fields, config, args.seed))


def _push(args: argparse.Namespace) -> None:
    load_libraries()
    from trl_tldr.pipeline.runs.hub import push_run

    stages = args.stages and [name.strip() for name in args.stages.split(",")]
    push_run(args.run.expanduser(), args.repo, stages, args.private)


def _export(args: argparse.Namespace) -> None:
    load_libraries()
    import torch

    from trl_tldr.pipeline.runs.export import export

    export(os.path.expanduser(args.model), args.destination.expanduser(), args.revision, getattr(torch, args.dtype))
    print(f"Wrote {args.destination}.")

"""`generate`, `summarize`, `push` and `export`: the commands that take a trained model."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.libraries import load_libraries


def add_to(commands: Any) -> None:
    generate = commands.add_parser("generate", help="try a trained model on a prompt, or on a file of prompts")
    given = generate.add_mutually_exclusive_group()
    given.add_argument("--prompt", dest="text", help="default: standard input")
    given.add_argument("--prompts", type=Path, metavar="FILE", help="a data file, or a .txt file with one on each line")
    generate.add_argument("--output", type=Path, metavar="FILE", help="for `--prompts`; default: standard output")
    summarize = commands.add_parser("summarize", help="try a trained model on a post")
    summarize.add_argument("--post", dest="text", help="default: standard input")
    summarize.set_defaults(prompts=None, output=None)
    for command in (generate, summarize):
        command.add_argument("model", help="a run folder, one of its stage folders, or any model's folder or Hub id")
        command.add_argument("--title", help="of a post")
        command.add_argument("--subreddit", help="of a post")
        command.add_argument(
            "--field", action="append", default=[], metavar="NAME=TEXT", help="a field of your template, or `system`"
        )
        command.add_argument("--temperature", type=float, default=0.01, help="default: 0.01")
        command.add_argument("--response_length", "--response-length", type=int, help="default: that of training")
        command.add_argument("--seed", type=int, default=0, help="default: 0")
        command.set_defaults(action=_generate)

    push = commands.add_parser("push", help="upload a run's models to the Hugging Face Hub, each with a model card")
    push.add_argument("run", type=Path, help="a run folder")
    push.add_argument("--repo", metavar="[OWNER/]NAME", help="a stage goes to NAME-STAGE; default: the run's name")
    push.add_argument("--stages", metavar="sft,ppo", help="default: every stage that the run has trained")
    push.add_argument(
        "--private", action="store_true", default=None, help="make private repositories, and refuse public ones"
    )
    push.set_defaults(action=_push)

    export = commands.add_parser("export", help="merge an adapter into a plain transformers model")
    export.add_argument("model", help="a stage folder, or any adapter's or model's folder or Hub id")
    export.add_argument("destination", type=Path, help="a new folder")
    export.add_argument("--revision", help="of a Hub id")
    export.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="default: the first"
    )
    export.set_defaults(action=_export)


def _generate(args: argparse.Namespace) -> None:
    if malformed := [item for item in args.field if "=" not in item]:
        raise UserError(f"`--field {malformed[0]}` must have the form NAME=TEXT.")
    if args.seed < 0:
        raise UserError(f"`--seed` is {args.seed}, but must be at least 0.")
    fields = {name: value for name in ("title", "subreddit") if (value := getattr(args, name)) is not None}
    fields |= dict(item.split("=", 1) for item in args.field)
    is_post, text = args.command == "summarize", args.text
    if args.prompts is None:
        text = text if text is not None or sys.stdin.isatty() else sys.stdin.read()
        if not (text or "").strip():
            noun = "post" if is_post else "prompt"
            raise UserError(f"There is no {noun}. Give it with `--{noun} TEXT`, or on standard input.")
        if args.output is not None:
            raise UserError("`--output` is for the responses to `--prompts FILE`.")
    elif fields:
        raise UserError("The rows of `--prompts` bring their own fields. Leave out `--field`, `--title` and the like.")
    elif args.output is not None and (args.output.exists() or args.output.suffix.lower() != ".jsonl"):
        raise UserError(f"`--output` is {args.output}, but must be a new .jsonl file.")
    load_libraries()
    from trl_tldr.data.chat.conversation import Chat
    from trl_tldr.data.pairs import write_whole
    from trl_tldr.pipeline.running.generating import Generator

    generator, sampling = Generator.find(args.model, is_post), (args.temperature, args.response_length, args.seed)
    if args.prompts is None:
        [answer] = generator.answer([generator.prompt_from(text.strip(), fields)], [fields], *sampling)
        print(Chat(answer["messages"]) if "messages" in answer else answer["response"])
        return
    rows, prompts = generator.prompts_in(args.prompts.expanduser())
    answers = zip(rows, generator.answer(prompts, rows, *sampling), strict=True)
    kept = (
        {f"given_{name}" if name in answer else name: row[name] for name in row} | answer for row, answer in answers
    )
    lines = "".join(json.dumps(row, default=str) + "\n" for row in kept)
    if args.output is None:
        print(lines, end="")
    else:
        write_whole(args.output.expanduser(), lines)


def _push(args: argparse.Namespace) -> None:
    load_libraries()
    from trl_tldr.pipeline.running.hub import push_run

    stages = args.stages and [name.strip() for name in args.stages.split(",")]
    push_run(args.run.expanduser(), args.repo, stages, args.private)


def _export(args: argparse.Namespace) -> None:
    load_libraries()
    import torch

    from trl_tldr.pipeline.running.exporting import export_model

    source = os.path.expanduser(args.model)
    export_model(source, args.destination.expanduser(), args.revision, getattr(torch, args.dtype))
    print(f"Wrote {args.destination}.")

"""The `trl_tldr` command. Heavy libraries load only inside the commands that need them."""

import argparse
import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from trl_tldr.commands import auditing, bench, doctor, judging, models, reference, training
from trl_tldr.errors import RunStopped, UserError, Waiting
from trl_tldr.version import __version__
from trl_tldr.waiting import awaited_text


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a character of the user's text
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # the process is this command's
        signal.signal(signal.SIGINT, _interrupt)
    parser = make_parser()
    args, overrides = parser.parse_known_args(argv)
    args.overrides = overrides
    if args.overrides and not args.takes_overrides:
        parser.error(f"unrecognized arguments: {' '.join(args.overrides)}")
    logger, handler = logging.getLogger("trl_tldr"), logging.StreamHandler()
    level = logging.DEBUG if args.verbose else logging.INFO
    logger.setLevel(level if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        return args.action(args) or 0
    except (UserError, RunStopped, FloatingPointError, MemoryError) as error:
        print(f"trl_tldr: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Waiting as reason:
        print(f"trl_tldr: waiting. {reason}", file=sys.stderr)
        return 3
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"trl_tldr: error: {error}. Free some space, and run the same command.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ntrl_tldr: interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)


def _interrupt(*_: object) -> None:
    """A reward function may catch the first Ctrl-C, and a judge's calls are waited for. The second ends the process."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if text := awaited_text():
        os.write(2, f"\n{text}A second Ctrl-C stops at once.\n".encode(errors="replace"))
    raise KeyboardInterrupt


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("trl_tldr", description="RLHF from a recipe: SFT, reward model, PPO and DPO.")
    parser.add_argument("--version", action="version", version=f"trl_tldr {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parser.set_defaults(takes_overrides=False, verbose=False)
    for module in (training, judging, bench, auditing, models, reference, doctor):
        module.add_to(commands)
    return parser

"""Checkpoints that can be trusted: whole, with finite weights, and saved before an interrupt."""

import json
import logging
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from torch import nn

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.fingerprints import checksum
from trl_tldr.models.processes import failing_together, on_main_process
from trl_tldr.replacing import files_in, sync
from trl_tldr.runs.folder import STATE_FILE
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER

logger = logging.getLogger(__name__)

CHECKSUMS_FILE = "checksums.json"  # of the files that a resume reads
SIZES_FILE = "sizes.json"  # which checkpoints of release 0.2 have in its place
EARLIER_RUN = "earlier-run-"
NOT_READ = (CHECKSUMS_FILE, SIZES_FILE, STATE_FILE, "README.md", "training_args.bin")
WRITE_ERRORS = ("os error", "inline_container", "PytorchStreamWriter", "iostream")  # Rust libraries', and torch's


def complete_checkpoints(folder: str | Path, to_resume: bool = True) -> Iterator[tuple[int, Path]]:
    """Steps and folders, newest first. To be evaluated, a checkpoint needs only its weights."""
    for step, path in _numbered(folder):
        if (fault := _fault_of(path, to_resume)) is None:
            yield step, path
        else:
            logger.warning("Passing over %s: %s.", path, fault)


def _numbered(folder: str | Path) -> list[tuple[int, Path]]:
    named = {path.name.partition("-")[2]: path for path in Path(folder).glob("checkpoint-*")}
    return sorted(((int(step), path) for step, path in named.items() if step.isdigit()), reverse=True)


def _fault_of(checkpoint: Path, to_resume: bool = True) -> str | None:
    """The trainer's state is written last, so a torn save lacks a readable one. Checksums show later damage."""
    listing = next(filter(Path.exists, (checkpoint / CHECKSUMS_FILE, checkpoint / SIZES_FILE)), None)
    try:
        json.loads((checkpoint / STATE_FILE).read_text())
        expected = json.loads(listing.read_text()) if listing else {}
    except (OSError, ValueError):
        return "it is missing, or its save was cut short"
    for name in (name for name in expected if to_resume or name.endswith(".safetensors")):
        if not _is_as_saved(checkpoint / name, expected[name]):
            return f"its {name} is missing or damaged"
    if not expected:  # as from TRL's own trainers
        files = {*checkpoint.glob("*.safetensors"), *(checkpoint.glob("*.pt") if to_resume else ())}
        files |= {checkpoint / "scheduler.pt"} if checkpoint / "optimizer.pt" in files else set()
        return next((f"its {file.name} is missing or damaged" for file in sorted(files) if not _opens(file)), None)
    return None


def _is_as_saved(file: Path, expected: str | int) -> bool:
    """By its checksum, or else its size."""
    try:
        return (checksum(file) if isinstance(expected, str) else file.stat().st_size) == expected or _is_edited(file)
    except OSError:
        return False


def _opens(file: Path) -> bool:
    try:
        return zipfile.is_zipfile(file) if file.suffix == ".pt" else safe_open(file, "pt") is not None
    except (OSError, SafetensorError):
        return False


def _is_edited(file: Path) -> bool:
    """A config that is still whole, as after its base model has moved."""
    try:
        return file.suffix == ".json" and json.loads(file.read_bytes()) is not None
    except ValueError:
        return False


@contextmanager
def _sealing(state: Any) -> Iterator[None]:
    """Checksum and sync a checkpoint as `Trainer` saves its state: after all else, and before older ones go."""
    save_state = state.save_to_json

    def seal(path: str) -> None:
        checkpoint = Path(path).parent
        files = [file for file in files_in(checkpoint) if file.name not in NOT_READ and file.name[0] != "."]
        checksums = {file.relative_to(checkpoint).as_posix(): checksum(file) for file in files}
        write_whole(checkpoint / CHECKSUMS_FILE, json.dumps(checksums, indent=2))
        sync([*files, checkpoint / CHECKSUMS_FILE])
        save_state(path)
        sync([Path(path), checkpoint])

    state.save_to_json = seal
    try:
        yield
    finally:
        del state.save_to_json


def newest_checkpoint(folder: str | Path) -> Path | None:
    return next((path for _, path in complete_checkpoints(folder)), None)


def checkpoint_to_resume(asked: str | bool | None, args: Any) -> Path | None:
    """The main process's choice. One that went by its own disk could start from another step than the rest."""
    checkpoint = on_main_process(lambda: _chosen_checkpoint(asked, args))
    with failing_together():
        if checkpoint is not None and not checkpoint.exists():
            raise UserError(
                f"Cannot resume from '{checkpoint}': it is not there. Every machine must be able to read it."
            )
    return checkpoint


def _chosen_checkpoint(asked: str | bool | None, args: Any) -> Path | None:
    """What `train` was given or, failing that, the config. There True also lets a first run start."""
    wanted = args.resume_from_checkpoint if asked is None else asked
    if str(wanted).lower() == "true":  # a parser leaves the config's as text
        checkpoint = newest_checkpoint(args.output_dir)
        if checkpoint is None and asked is True:
            raise UserError(f"There is no complete checkpoint in '{args.output_dir}' to resume from.")
    else:
        checkpoint = Path(str(wanted)) if wanted and str(wanted).lower() != "false" else None
    if checkpoint is None:
        return None
    is_checkpoint = checkpoint.name.startswith("checkpoint-") or (checkpoint / CHECKSUMS_FILE).exists()
    if is_checkpoint and (fault := _fault_of(checkpoint)):
        raise UserError(f"Cannot resume from '{checkpoint}': {fault}. True resumes the newest whole checkpoint.")
    if not any([*checkpoint.glob("optimizer*"), *checkpoint.glob("global_step*")]):  # the latter is DeepSpeed's
        logger.warning("%s holds no optimizer state, so this will not equal an unbroken run.", checkpoint)
    return checkpoint


def set_aside_other_runs(folder: Path, resumed: Path | None) -> None:
    """Move what this run does not descend from, and would overwrite, delete or resume from."""
    found = {step: path for step, path in _numbered(folder) if _fault_of(path, to_resume=False) is None}
    own = next((step for step, path in found.items() if resumed and path.samefile(resumed)), -1)
    others = [path for step, path in found.items() if step > own]
    if own < 0 and (folder / ROLLOUTS_FOLDER).is_dir():
        others.append(folder / ROLLOUTS_FOLDER)
    set_aside(others, folder)


def set_aside(paths: list[Path], folder: Path) -> None:
    if paths:
        place = next(path for number in count(1) if not (path := folder / f"{EARLIER_RUN}{number}").exists())
        place.mkdir()
        for path in paths:
            path.rename(place / path.name)
        logger.warning("What an earlier run left is now in '%s': %s.", place, ", ".join(path.name for path in paths))


def remove_checkpoints(folder: str | Path) -> None:
    for checkpoint in Path(folder).glob("checkpoint-*"):
        (checkpoint / STATE_FILE).unlink(missing_ok=True)  # so that what a kill leaves does not pass for whole
        shutil.rmtree(checkpoint)


@contextmanager
def writing_to(folder: str | Path) -> Iterator[None]:
    """Each library reports a full disk in its own way, and torch's does not mention the disk."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not any(words in str(error) for words in WRITE_ERRORS):
            raise
        raise RunStopped(
            f"Cannot save in '{folder}'. If its disk is full, free some space and resume: earlier checkpoints are "
            f"intact. The cause: {error}"
        ) from error


def require_finite_weights(model: nn.Module, step: int) -> None:
    """A finite loss can have a gradient that is not, and the next loss would show it only after a save."""
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    shards = ((name, weight.to_local() if hasattr(weight, "to_local") else weight) for name, weight in trained)
    if broken := gather_object([name for name, shard in shards if not shard.isfinite().all()]):
        raise FloatingPointError(
            f"After step {step}, {broken[0]} is no longer finite, so it was not saved. Earlier checkpoints are intact. "
            "Try a lower learning rate, or fp32."
        )


@contextmanager
def saving_checkpoint(args: Any, state: Any, accelerator: Any) -> Iterator[None]:
    """Around `Trainer`'s save, so that a checkpoint passes for whole only once it is."""
    checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
    with writing_to(args.output_dir):
        if args.should_save:
            for name in (STATE_FILE, CHECKSUMS_FILE, SIZES_FILE):
                (checkpoint / name).unlink(missing_ok=True)  # an earlier save's would vouch for a half-written one
        accelerator.wait_for_everyone()
        with _sealing(state):
            yield

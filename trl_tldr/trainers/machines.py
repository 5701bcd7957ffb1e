"""What must hold before processes on several machines can train together."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.models.processes import on_main_process, process_name

PATIENCE_SECONDS = 5.0  # for a network file system to show a new file
SLURM_TASKS = "SLURM_STEP_NUM_TASKS"  # `SLURM_NTASKS` is also set in a batch script, which is one process


def spans_machines(processes: int) -> bool:
    return processes > int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def require_joined_tasks() -> None:
    """`srun` starts tasks, but does not tell PyTorch of them. Neither does a launcher for one machine in each."""
    tasks, joined = int(os.environ.get(SLURM_TASKS, 1)), PartialState().num_processes
    in_each = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if joined < tasks * in_each:
        raise UserError(
            f"`srun` has started {tasks} tasks that do not know of each other, so each would train alone. Submit the "
            "script that `trl_tldr recipes copy slurm` writes, or start one task. If they are meant to be separate "
            f"runs, put `env -u {SLURM_TASKS}` before each one's command."
        )


def require_shared_folder(folder: Path) -> None:
    """The main process leaves a file there, and every other one must find it."""
    if (state := PartialState()).num_processes == 1:
        return

    def leave_mark() -> str:
        write_whole(mark := folder / f".shared-{uuid.uuid4().hex}", "")
        return mark.name

    mark = folder.absolute() / on_main_process(leave_mark)
    try:
        apart = gather_object([] if _appears(mark) else [f"{process_name()} does not find it in {mark.parent}"])
    finally:
        if state.is_main_process:
            mark.unlink(missing_ok=True)
    if apart:
        raise UserError(
            f"The machines do not share the folder '{folder}': the first process wrote a file there, and {apart[0]}. "
            "Set `output_dir` to a folder that all of them mount at the same path."
        )


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not os.path.exists(file):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in reversed(file.parents):
            with suppress(OSError):
                os.scandir(folder).close()  # NFS remembers that a name was missing until its folder is opened
    return True

"""Taking hold of a run's or a sweep's folder, for all the processes of one command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trl_tldr.models.processes import on_main_process
from trl_tldr.runs.folder import RunFolder
from trl_tldr.trainers.machines import require_joined_tasks, require_shared_folder


@contextmanager
def holding(folder: RunFolder) -> Iterator[None]:
    """Inside, no other command can write there, and every process sees what the main one writes."""
    require_joined_tasks()
    with ExitStack() as lock:
        on_main_process(lambda: lock.enter_context(folder.locked()))
        require_shared_folder(folder.path)
        yield

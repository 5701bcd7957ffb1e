"""Loading the heavy libraries for a run or a command, quietly."""

import logging
import os
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec


def load_libraries() -> None:
    """Their bars for loading weights and mapping rows would bury the stages' own. Downloads keep theirs."""
    from trl_tldr.models.allocator import use_huge_pages

    use_huge_pages()
    import datasets
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    if find_spec("deepspeed"):  # accelerate will import it, and its log would go to standard output
        with redirect_stdout(sys.stderr):
            import deepspeed  # noqa: F401
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # of an optional kernel, on import
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()

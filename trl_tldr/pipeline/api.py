"""`trl_tldr.run`, which the commands use too. A recipe is read and checked before torch is loaded."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.libraries import load_libraries
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.runs.run import Run


def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    callbacks: Sequence[Any] = (),
    only: str | None = None,
) -> Run:
    """Run a recipe's stages, skipping what is finished and resuming what is not.

    ```python
    def brevity(completions):
        return [-len(text) / 100 for text in completions]

    run = trl_tldr.run("quickstart", {"output_dir": "runs/brief", "ppo.kl_coef": 0.1, "rewards": [brevity]})
    ```

    Args:
        recipe: A shipped recipe's name, a YAML file, or a mapping with a recipe's keys.
        overrides: Values by key, such as `ppo.kl_coef`, or the words of a command line.
        callbacks: For each stage that trains: `TrainerCallback`s, or functions that take one dict, which has the
            `stage`, the `step` and the metrics that were logged at it.
        only: Run just this stage. Asked for by name, an evaluation starts afresh.
    """
    if not isinstance(callbacks, list | tuple):
        raise UserError("`callbacks` must be a list, also of one.")
    loaded = load_recipe(recipe, overrides)
    require_known([only] if only else [], loaded.sections, "only: ", f" The stages are {', '.join(loaded.sections)}.")
    load_libraries()
    from trl_tldr.pipeline.running.runner import run_stages

    with _showing_progress():
        run_stages(loaded, only, callbacks)
    return Run.open(Path(loaded.output_dir).expanduser())


@contextmanager
def _showing_progress() -> Iterator[None]:
    """As the command does, unless the program has set up its own logging."""
    logger, handler = logging.getLogger("trl_tldr"), logging.StreamHandler()
    if logger.hasHandlers() or logger.level or os.environ.get("RANK", "0") != "0":
        yield
        return
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)

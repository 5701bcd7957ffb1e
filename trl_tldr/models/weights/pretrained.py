"""Repairs around transformers' `from_pretrained` and `save_pretrained`."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from trl_tldr.errors import UserError
from trl_tldr.models.sharding import loading_unsharded


@contextmanager
def loading_quietly() -> Iterator[None]:
    """Of a whole model on each process. The table of unused and new weights alarms when a head is swapped."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with loading_unsharded():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def saving_generation_config(model: Any, folder: Path, stop_tokens: Collection[int] = ()) -> Iterator[None]:
    """Around a save of this transformers model or of its adapter. Writes its generation config, with these stops too.

    peft saves none. transformers refuses one with a setting that it would not use, such as `temperature` without
    `do_sample`, though it loads one.
    """
    own = getattr(model, "generation_config", None)
    if own is None:
        yield
        return
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
    saved = copy.deepcopy(own)
    listed = [own.eos_token_id] if isinstance(own.eos_token_id, int) else list(own.eos_token_id or ())
    if further := sorted(set(stop_tokens).difference(listed)):
        saved.eos_token_id = listed + further
    saved._from_model_config = False  # or loading may build it anew from config.json
    saved.compile_config = None  # which JSON cannot bring back
    saved.to_json_file(folder / GENERATION_CONFIG_NAME)


def require_loadable_generation_config(model: Any) -> None:
    if (config := getattr(model, "generation_config", None)) is None:
        return
    try:
        config.validate()
    except ValueError as error:
        raise UserError(f"The trained model would not load, because of its `generation_config`: {error}") from error

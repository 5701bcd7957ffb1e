"""Starting and stopping vLLM inside the trainer's process, which it would treat as its own."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from trl_tldr.models.inspection import overriding

# TRL and vLLM set these for the engine's start. Whatever read them later would believe in a launcher.
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def start_colocated(start: Callable[[], Any], policy: nn.Module, device: torch.device) -> Any:
    """Returns the `VLLMGeneration` that `start` makes.

    vLLM runs GPT-NeoX and others by rewriting transformers' own class, after which no model of that class works
    outside vLLM. So the changes move to a subclass, which only vLLM's model has.
    """
    classes = {type(module) for module in policy.modules() if isinstance(module, PreTrainedModel)}
    before = {cls: (cls.__bases__, dict(vars(cls))) for cls in classes}
    try:
        with _keeping_random_state(device), _keeping_settings():
            engine = start()
    finally:
        subclasses = {cls: _split_off(cls, *before[cls]) for cls in classes if cls.__bases__ != before[cls][0]}

    def use_subclasses(model: nn.Module) -> None:
        for module in model.modules():
            if type(module) in subclasses:
                module.__class__ = subclasses[type(module)]

    engine.llm.apply_model(use_subclasses)
    return engine


def stop_colocated(engine: Any, keeps_default_group: bool) -> None:
    """Free its memory and its process groups. It would destroy the default group too, whoever had made that."""
    destroy = torch.distributed.destroy_process_group

    def destroy_if_its_own(group: Any = None) -> None:
        if group is not None or not keeps_default_group:
            destroy(group)

    with overriding(torch.distributed, destroy_process_group=destroy_if_its_own):
        engine.llm.llm_engine.engine_core.shutdown()


def _split_off(cls: type, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    """Give a class these bases and attributes again. Returns a subclass that behaves as it did until then."""
    added = [base for base in cls.__bases__ if base not in bases]
    changed = {name: own for name, own in vars(cls).items() if name not in attributes or attributes[name] is not own}
    cls.__bases__ = bases
    for name in changed:
        if name in attributes:
            setattr(cls, name, attributes[name])
        else:
            delattr(cls, name)
    return type(cls.__name__, (cls, *added), changed | {"__module__": cls.__module__})  # transformers goes by names


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    """vLLM seeds every generator by the process's rank alone, and dropout and the rewards draw from them too."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _keeping_settings() -> Iterator[None]:
    variables = {name: os.environ[name] for name in LAUNCHER_VARIABLES if name in os.environ}
    try:
        with overriding(torch, set_float32_matmul_precision=lambda _: None):  # which would undo the config's `tf32`
            yield
    finally:
        for name in LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)

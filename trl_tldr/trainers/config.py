"""What the trainers' configs have in common."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, get_args, get_origin

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.models.devices import cpu_has_bf16, has_native_bf16
from trl_tldr.presets import overlay
from trl_tldr.publish.tracker_callbacks import keep_trackio_local
from trl_tldr.trainers.engines import engine_of, require_installed_engine
from trl_tldr.trainers.machines import spans_machines

Config = TypeVar("Config", bound="CommonConfig")

CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # its name in later releases, and in all
ENGINE_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")


class _Derived(int):
    """An accumulation that `global_batch_size` has set. A copy with other batch fields derives it anew."""


class _IfNeeded(int):
    """Checkpointing that nobody asked for. It is on for whatever runs the model by itself, as in TRL."""


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


# At run time a plain mixin: as a subclass, it would bring back `TrainingArguments`' defaults over TRL's.
if TYPE_CHECKING:
    from transformers import TrainingArguments as _Arguments
else:
    _Arguments = object


@dataclass
class CommonConfig(_Arguments):
    """Sits before TRL's config among a subclass's bases."""

    global_batch_size: int | None = option(
        None, "Examples per step over all devices. Sets `gradient_accumulation_steps` to match."
    )
    dedicated_pad_token: bool = option(
        False, "Add `[PAD]` to a tokenizer that would pad with EOS, if the model has a spare embedding row."
    )
    decay_all_parameters: bool = option(False, "Apply weight decay to biases and norms too, as plain AdamW does.")

    gradient_checkpointing: bool | None = field(
        default=None,
        metadata={
            "help": "Recompute activations to save memory. By default, only in steps whose activations would not fit.",
            "nargs": "?",
            "const": True,
        },
    )

    PAPER: ClassVar[dict[str, Any]] = {
        "learning_rate": 3e-6,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.01,
        "decay_all_parameters": True,
        "max_grad_norm": 0.0,
        "lr_scheduler_type": "cosine",
        "num_train_epochs": 1,
        "seed": 44413,
        "disable_dropout": True,
        "dedicated_pad_token": True,
    }

    @classmethod
    def paper(cls: type[Config], **overrides: Any) -> Config:
        """The config with every detail and hyperparameter of the N+ paper, then `overrides`."""
        return cls(**overlay(cls.paper_values(overrides), overrides))

    @classmethod
    def paper_values(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        """Those of `PAPER` that still hold beside these settings."""
        return cls.PAPER

    def __post_init__(self) -> None:
        self._choose_precision()
        self._default_to_checkpointing()
        require_installed_engine(self.deepspeed)
        self._join_cpu_processes()
        self._check_choices()
        keep_trackio_local(self)
        self.require_positive("per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_size")
        self.require_positive("per_device_eval_batch_size")
        self.require_between(0, float("inf"), "learning_rate", "weight_decay", "num_train_epochs")
        self.require_between(0, 2**32 - 1, "seed", "data_seed")
        super().__post_init__()
        if (engine := engine_of(self)) and engine.name == "FSDP2" and re.search("(?<!torch_)8bit|paged", self.optim):
            raise UserError(
                f"The optimizer {self.optim.value} cannot step FSDP2's shards. Use another, or another engine."
            )
        if self.save_on_each_node and spans_machines(self.process_count):
            raise UserError(
                "`save_on_each_node` would leave checkpoints without weights, since transformers writes those on the "
                "first machine only. Turn it off, and set `output_dir` to a folder that all machines share."
            )
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and self.device.type != "cpu"
        if self.global_batch_size is not None:
            self._fit_global_batch(self.global_batch_size)

    @property
    def process_count(self) -> int:
        """`world_size`, which `PPOConfig` turns into a plain field."""
        return TrainingArguments.world_size.fget(self)

    def require_positive(self, *names: str) -> None:
        for name in names:
            require_above_zero(name, getattr(self, name))

    def require_between(self, low: float, high: float, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                limits = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
                raise UserError(f"`{name}` is {value}, but must be {limits}.")

    def is_set(self, name: str) -> bool:
        return getattr(self, name) != self.__dataclass_fields__[name].default

    def require_needed(self, needed: str, *names: str) -> None:
        """Refuse fields that are set although the one they modify is off."""
        for name in names:
            if self.is_set(name) and not getattr(self, needed):
                raise UserError(f"`{name}` has no effect without `{needed}`. Set both, or neither.")

    @property
    def checkpoints_only_if_needed(self) -> bool:
        return all(isinstance(getattr(self, name), _IfNeeded) for name in CHECKPOINTING if hasattr(self, name))

    def _choose_precision(self) -> None:
        """TRL's default is bf16, which fails or crawls on other hardware than a recent GPU. "auto" asks a CPU too."""
        self.bf16: Any
        self.use_cpu: bool
        has_engine = self.deepspeed or self.fsdp or any(map(parse_flag_from_env, ENGINE_VARIABLES))
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 in ("auto", True) and on_cpu and cpu_has_bf16() and not (self.fp16 or has_engine):
            self.bf16, self.use_cpu = True, True  # without which transformers refuses it
        elif self.bf16 in ("auto", None):
            self.bf16 = None if has_native_bf16() and not self.use_cpu else False

    def _default_to_checkpointing(self) -> None:
        names = [name for name in CHECKPOINTING if hasattr(self, name)]
        given = (getattr(self, name) for name in names)
        setattr(
            self, names[0], next((value for value in given if not isinstance(value, _IfNeeded | None)), _IfNeeded(True))
        )

    def _join_cpu_processes(self) -> None:
        """Launched on a machine without GPUs, each process would take itself for the only one."""
        if "LOCAL_RANK" in os.environ and not self.use_cpu and not torch.accelerator.is_available():
            if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
                self.ddp_backend: str | None = self.ddp_backend or "gloo"
            elif not self.deepspeed:
                self.use_cpu = True

    def _check_choices(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            if get_origin(spec.type) is Literal and getattr(self, name) not in get_args(spec.type):
                choices = ", ".join(map(repr, get_args(spec.type)))
                raise UserError(f"`{name}` is {getattr(self, name)!r}, but must be one of {choices}.")

    def _fit_global_batch(self, global_batch: int) -> None:
        per_process, left_over = divmod(global_batch, self.process_count)
        if left_over:
            raise UserError(
                f"`global_batch_size` is {global_batch}, which {self.process_count} processes cannot share equally. "
                "Change it, or the number of processes."
            )
        self.per_device_train_batch_size: int
        self.gradient_accumulation_steps: int
        micro_batch = max(size for size in range(1, self.per_device_train_batch_size + 1) if per_process % size == 0)
        stated = 1 if isinstance(self.gradient_accumulation_steps, _Derived) else self.gradient_accumulation_steps
        if stated not in (1, per_process // micro_batch):
            raise UserError(
                f"`global_batch_size` {global_batch} needs {per_process // micro_batch} accumulation steps, but "
                f"`gradient_accumulation_steps` is {self.gradient_accumulation_steps}. Set only one of the two."
            )
        self.per_device_train_batch_size = micro_batch
        self.gradient_accumulation_steps = _Derived(per_process // micro_batch)

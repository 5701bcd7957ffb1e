"""Which of DDP, DeepSpeed and FSDP2 a trainer runs under."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from accelerate.utils import parse_flag_from_env

from trl_tldr.errors import UserError


class DistributedBackend(NamedTuple):
    name: str
    shards_weights: bool


def engine_of(args: Any) -> DistributedBackend | None:
    """The engine that the config or the launcher asks for. None is one device, or DDP."""
    if (plugin := args.deepspeed_plugin) is not None:
        stage = plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0)
        return DistributedBackend(f"ZeRO-{stage}", stage == 3)
    if args.fsdp:
        return DistributedBackend(f"FSDP{args.fsdp_plugin_args.get('fsdp_version', 1)}", True)
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return DistributedBackend(f"FSDP{os.environ.get('FSDP_VERSION', 1)}", True)
    return None


def require_installed_engine(deepspeed_config: Any) -> None:
    if (deepspeed_config or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")) and find_spec("deepspeed") is None:
        raise UserError("DeepSpeed is not installed. Install the extra: pip install 'trl_tldr[deepspeed]'.")


def half_precision(args: Any) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def require_same_engine(checkpoint: Path, accelerator: Any) -> None:
    """Each keeps the optimizer's state in its own form, and `Trainer` would go on without it."""
    marks = {"DeepSpeed": "global_step*", "FSDP": "pytorch_model_fsdp*", "one device or DDP": "optimizer.pt"}
    saved = next((name for name, mark in marks.items() if any(checkpoint.glob(mark))), None)
    running = running_engine(accelerator) or "one device or DDP"
    if saved not in (None, running):
        raise UserError(
            f"'{checkpoint}' was saved under {saved}, and this run is under {running}. Launch it as before, or "
            "delete the checkpoints to start the stage again."
        )


def running_engine(accelerator: Any) -> Literal["DeepSpeed", "FSDP", None]:
    """The one that accelerate has started, which on some hardware is not the one that was asked for."""
    if getattr(accelerator.state, "deepspeed_plugin", None) is not None:
        return "DeepSpeed"
    return None if getattr(accelerator.state, "fsdp_plugin", None) is None else "FSDP"

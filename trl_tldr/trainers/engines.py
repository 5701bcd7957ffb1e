"""What a trainer must do differently under DDP, DeepSpeed and FSDP2."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor, nn
from trl.trainer.base_trainer import _BaseTrainer

from trl_tldr.errors import UserError
from trl_tldr.models.devices import placed
from trl_tldr.models.inspection import bare
from trl_tldr.models.weights.roles import copy_sharing
from trl_tldr.models.weights.sharding import is_sharded, whole_weights

Item = TypeVar("Item")


class Engine(NamedTuple):
    name: str
    shards_weights: bool


def engine_of(args: Any) -> Engine | None:
    """The engine that the config or the launcher asks for. None is one device, or DDP."""
    if (plugin := args.deepspeed_plugin) is not None:
        stage = plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0)
        return Engine(f"ZeRO-{stage}", stage == 3)
    if args.fsdp:
        return Engine(f"FSDP{args.fsdp_plugin_args.get('fsdp_version', 1)}", True)
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return Engine(f"FSDP{os.environ.get('FSDP_VERSION', 1)}", True)
    return None


def require_installed_engine(deepspeed_config: Any) -> None:
    if (deepspeed_config or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")) and find_spec("deepspeed") is None:
        raise UserError("DeepSpeed is not installed. Install the extra: pip install 'trl_tldr[deepspeed]'.")


def half_precision(args: Any) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


class EngineTrainer(_BaseTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._hollow_copies: dict[nn.Module, nn.Module] = {}
        self._has_met = False  # whether the processes have exchanged anything of this step's
        super().__init__(*args, **kwargs)
        if (engine := engine_of(self.args)) is not None and not self._has_engine:
            raise UserError(
                f"{engine.name} is asked for, but accelerate does not start it on this hardware, or with `use_cpu`. "
                "Leave it out of the config or the launch command."
            )

    @property
    def _has_engine(self) -> bool:
        return self.is_deepspeed_enabled or self.is_fsdp_enabled

    def _in_step(
        self, model: nn.Module, passes: Sequence[Item], idle: Callable[[], Tensor], sync: bool = True
    ) -> Iterator[Item]:
        """Yield this process's passes of one optimizer step. With `sync`, the last one completes the gradient.

        DDP's processes meet only then. An engine's meet in every pass, so one with fewer adds passes that weigh
        nothing: `idle` runs the model and returns any output.
        """
        count = max(gather_object([len(passes)])) if self._has_engine else max(len(passes), 1)
        for number in range(len(passes) - count, len(passes)):
            with self._syncing(model, sync and number == len(passes) - 1):
                if number >= 0:
                    yield passes[number]
                else:
                    self._backward(idle().sum() * 0)

    @contextmanager
    def _syncing(self, model: nn.Module, sync: bool) -> Iterator[None]:
        # DeepSpeed takes its optimizer step inside the backward pass that syncs. Held back, FSDP's gradients are whole.
        state = self.accelerator.gradient_state
        before = state.sync_gradients
        state._set_sync_gradients(sync)
        self._has_met |= sync
        try:
            with nullcontext() if sync or self._has_engine else self.accelerator.no_sync(model):
                yield
        finally:
            state._set_sync_gradients(before)

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))

    def allow_whole(self, model: nn.Module) -> None:
        """Prepare `whole`, before the engine puts its hooks into the model."""
        if self._has_engine and (engine := engine_of(self.args)) and engine.shards_weights:
            hollow = {id(weight): nn.Parameter(torch.empty(0), requires_grad=False) for weight in model.parameters()}
            self._hollow_copies[model] = copy_sharing(model, [bare(model).config], hollow).eval().to(self.args.device)

    @contextmanager
    def whole(self, model: nn.Module) -> Iterator[nn.Module]:
        """The trained model, or a part of it, in a form that each process can run by itself. All must enter."""
        if not is_sharded(self.model):
            yield placed(model, self.args.device) if self._has_engine else model
            return
        copy = self._hollow_copies[model]
        prefix = next(name and f"{name}." for name, part in self.model.named_modules() if part is model)
        slots = dict(copy.named_parameters())
        for name, weight in whole_weights(self.model, {prefix + name for name in slots}):
            slots[name.removeprefix(prefix)].data = weight.to(self.args.device, half_precision(self.args))
        try:
            yield copy
        finally:
            for slot in slots.values():
                slot.data = slot.new_empty(0)
            torch.clear_autocast_cache()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """`Trainer` saves a sharded model whole only under some of each engine's settings."""
        if not is_sharded(self.model):
            super().save_model(output_dir, _internal_call)
            return
        weights = {name: weight.cpu() for name, weight in whole_weights(self.model) if self.args.should_save}
        if self.args.should_save:
            self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _require_same_engine(self, checkpoint: Path) -> None:
        """Each keeps the optimizer's state in its own form, and `Trainer` would go on without it."""
        marks = {"DeepSpeed": "global_step*", "FSDP": "pytorch_model_fsdp*", "one device or DDP": "optimizer.pt"}
        saved = next((name for name, mark in marks.items() if any(checkpoint.glob(mark))), None)
        running = "DeepSpeed" if self.is_deepspeed_enabled else "FSDP" if self.is_fsdp_enabled else "one device or DDP"
        if saved not in (None, running):
            raise UserError(
                f"'{checkpoint}' was saved under {saved}, and this run is under {running}. Launch it as before, or "
                "delete the checkpoints to start the stage again."
            )

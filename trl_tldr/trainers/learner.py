"""How a step's gradient is computed: in which passes, on which processes, and again if memory runs out.

None of it changes the maths.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.errors import is_out_of_memory
from trl_tldr.models.compute.budget import release_memory, tokens_that_fit, within_memory
from trl_tldr.models.compute.forward import in_passes
from trl_tldr.models.compute.layers import layer_options, layers_of
from trl_tldr.models.compute.passes import largest_pass, passes_for
from trl_tldr.models.compute.routes import kernel_for
from trl_tldr.models.devices import to_device
from trl_tldr.models.inspection import backbone_of, evaluation_mode, unwrap_model
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.sharding import is_sharded, unsharded_weights
from trl_tldr.models.weights.roles import copy_sharing
from trl_tldr.trainers.engines import engine_of, half_precision, running_engine

logger = logging.getLogger(__name__)

Part = TypeVar("Part")
Result = TypeVar("Result")

LEAST_GOOD_PASS = 1024  # tokens. Smaller passes lose more time than checkpointing does


def why_layers_cannot_compile(args: Any, model: nn.Module | None = None) -> str | None:
    engine = engine_of(args)
    obstacles = {
        "ZeRO-3, whose hooks run inside each layer": engine and engine.name == "ZeRO-3",
        "FSDP's own checkpointing": args.fsdp and (args.fsdp_config or {}).get("activation_checkpointing"),
        "a mode that captures CUDA graphs, which need passes of one size": (
            args.torch_compile_mode in ("reduce-overhead", "max-autotune")
        ),
        "a model whose layers transformers does not mark": model is not None and not layers_of(backbone_of(model)),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def require_finite(loss: Tensor, step: int) -> Tensor:
    """`Trainer` would apply the update and log the loss as 0."""
    if not torch.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss.item()} at step {step + 1}, so training stopped before that update. Earlier "
            "checkpoints are intact. Try a lower learning rate, or fp32."
        )
    return loss


class Learner:
    """Every trainer holds one. A step goes like this:

    ```python
    def add_gradient(max_tokens):
        passes = learner.split(sequences, max_tokens)
        for rows in learner.each_pass(model, passes, idle):
            learner.backward(loss_of(sequences.select(rows)))

    learner.compute_gradient(model, sequences, add_gradient)
    ```

    There, `model` is the one that `Trainer` gives to `training_step`, inside the launcher's wrapper.

    Args:
        root: The trainer's model.
        trained: The models in it, such as a policy and its critic.
    """

    def __init__(self, accelerator: Any, args: Any, root: nn.Module, trained: list[nn.Module]) -> None:
        self.accelerator, self.args, self.root, self.trained = accelerator, args, root, trained
        self.engine = running_engine(accelerator)
        self.shards_weights = (
            self.engine is not None and (asked := engine_of(args)) is not None and asked.shards_weights
        )
        self.has_synced = False  # whether the processes have exchanged anything of this step's
        self._must_checkpoint = False
        self._empty_copies: dict[nn.Module, nn.Module] = {}

    @property
    def packs(self) -> bool:
        """Whether a pass is one packed row, and not padded rows."""
        with self.accelerator.autocast():
            return all(kernel_for(model) is not None for model in self.trained)

    def split(
        self, sequences: Sequences, max_tokens: int, paired: bool = False, max_entries: float = math.inf
    ) -> list[list[int]]:
        """The entries of each pass. A prompt's stay together where they fit."""
        with self.accelerator.autocast():
            return passes_for(self.trained, sequences, max_tokens, paired, max_entries)

    def compute_gradient(
        self,
        model: nn.Module,
        sequences: Sequences,
        add_gradient: Callable[[int], Result],
        undivided: int = 0,
        least: int = 0,
    ) -> Result:
        """Call `add_gradient` with the most tokens for a pass.

        If memory runs out, the gradient is thrown away and `add_gradient` starts again: with half the tokens, and in
        the end with checkpointing.

        Args:
            undivided: The tokens of a pass that should stay whole unless memory does run out.
            least: The tokens of a pass that must stay whole. By default, the longest entry's.
        """
        least = least or sequences.longest()
        wanted = undivided or largest_pass(self.trained[0], sequences, self.args.max_tokens_per_pass)
        with self.accelerator.autocast():
            fit_if_kept = tokens_that_fit(self.trained, training=True, keeps_activations=True)
            fit_if_checkpointed = tokens_that_fit(self.trained, training=True, keeps_activations=False)
        enough = undivided or max(min(wanted, LEAST_GOOD_PASS), least)
        keeps = not self._can_checkpoint or (self._may_keep_activations and fit_if_kept >= enough)
        tokens = undivided or min(wanted, fit_if_kept if keeps else fit_if_checkpointed)

        self.has_synced = False
        what = "a training pass" if keeps else "a checkpointed training pass"
        start_again = partial(self._start_step_again, model)
        try:
            with layer_options(self.trained, keeps_activations=keeps):
                return within_memory(self.trained[0], what, tokens, least, add_gradient, start_again)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and keeps and self._can_checkpoint and start_again()):
                raise
        logger.warning("Memory ran out, so activations are now checkpointed. Results do not change.")
        self._must_checkpoint = True
        release_memory()
        return self.compute_gradient(model, sequences, add_gradient, undivided, least)

    def each_pass(
        self, model: nn.Module, passes: Sequence[Part], idle: Callable[[], Tensor], sync: bool = True
    ) -> Iterator[Part]:
        """Yield this process's passes of one optimizer step. With `sync`, the last one completes the gradient.

        DDP's processes meet only then. An engine's meet in every pass, so one with fewer adds passes that weigh
        nothing: `idle` runs the model and returns any output.
        """
        count = max(gather_object([len(passes)])) if self.engine else max(len(passes), 1)
        for number in range(len(passes) - count, len(passes)):
            with self._syncing(model, sync and number == len(passes) - 1):
                if number >= 0:
                    yield passes[number]
                else:
                    self.backward(idle().sum() * 0)

    def backward(self, loss: Tensor) -> None:
        if self.engine == "DeepSpeed":
            self.accelerator.backward(loss, scale_wrt_gas=False)
        else:
            self.accelerator.backward(loss)

    def infer(
        self,
        function: Callable[[Any, Sequences], Tensor],
        model: nn.Module,
        sequences: Sequences,
        max_entries: float = math.inf,
    ) -> Tensor:
        """Apply a function of a model to every entry, without gradients and in passes that fit the memory."""
        with evaluation_mode(model), self.accelerator.autocast():
            max_tokens = self.args.max_tokens_per_pass
            return in_passes(partial(function, model), model, sequences, max_tokens, max_entries=max_entries)

    def prepare_to_unshard(self, model: nn.Module) -> None:
        """For `unsharded`, before the engine puts its hooks into the model."""
        if self.shards_weights:
            empty = {id(weight): nn.Parameter(torch.empty(0), requires_grad=False) for weight in model.parameters()}
            self._empty_copies[model] = (
                copy_sharing(model, [unwrap_model(model).config], empty).eval().to(self.args.device)
            )

    @contextmanager
    def unsharded(self, model: nn.Module) -> Iterator[nn.Module]:
        """A trained model in a form that each process can run by itself. All processes must enter."""
        if not is_sharded(self.root):
            yield to_device(model, self.args.device) if self.engine else model
            return
        copy = self._empty_copies[model]
        path = next(name for name, part in self.root.named_modules() if part is model)
        prefix = f"{path}." if path else ""
        slots = dict(copy.named_parameters())
        for name, weight in unsharded_weights(self.root, {prefix + name for name in slots}):
            slots[name.removeprefix(prefix)].data = weight.to(self.args.device, half_precision(self.args))
        try:
            yield copy
        finally:
            for slot in slots.values():
                slot.data = slot.new_empty(0)
            torch.clear_autocast_cache()

    @property
    def _can_checkpoint(self) -> bool:
        return any(layer.gradient_checkpointing for model in self.trained for layer in layers_of(backbone_of(model)))

    @property
    def _may_keep_activations(self) -> bool:
        """Whoever shards weights is short of memory, and a sharded step cannot be started again."""
        return self.args.checkpoints_only_if_needed and not (self._must_checkpoint or self.shards_weights)

    def _start_step_again(self, model: Any) -> bool:
        """Only while the other processes have seen nothing of this step."""
        if self.engine or (self.has_synced and self.args.world_size > 1):
            return False
        model.zero_grad()
        if hasattr(model, "require_forward_param_sync"):  # DDP has sent its buffers already
            model.require_forward_param_sync = False
        return True

    @contextmanager
    def _syncing(self, model: nn.Module, sync: bool) -> Iterator[None]:
        # DeepSpeed takes its optimizer step inside the backward pass that syncs. Held back, FSDP's gradients are whole.
        state = self.accelerator.gradient_state
        before = state.sync_gradients
        state._set_sync_gradients(sync)
        self.has_synced |= sync
        try:
            with nullcontext() if sync or self.engine else self.accelerator.no_sync(model):
                yield
        finally:
            state._set_sync_gradients(before)

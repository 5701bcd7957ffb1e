"""How a trainer runs its passes: how large, whether checkpointed, whether compiled. None of it changes the maths."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from accelerate.utils import TorchDynamoPlugin
from torch import nn

from trl_tldr.errors import is_out_of_memory
from trl_tldr.models.compute.attention import without_cudnn
from trl_tldr.models.compute.budget import release_memory, tokens_that_fit, within_memory
from trl_tldr.models.compute.layers import layer_options, layers_of, options_of
from trl_tldr.models.compute.passes import largest_pass
from trl_tldr.models.inspection import backbone
from trl_tldr.models.sequences import Sequences
from trl_tldr.trainers.engines import EngineTrainer, engine_of
from trl_tldr.trainers.speed import Speedometer

logger = logging.getLogger(__name__)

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
        "a model whose layers transformers does not mark": model is not None and not layers_of(backbone(model)),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


class PassTrainer(EngineTrainer):
    router_aux_loss_coef = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._speed, self._must_checkpoint = Speedometer(), False
        super().__init__(*args, **kwargs)

    @property
    def _trained_models(self) -> list[nn.Module]:
        return [self.model]

    @property
    def _frozen_models(self) -> list[nn.Module]:
        return []

    @property
    def _runs_own_passes(self) -> bool:
        return True

    def _ask_for_router_loss(self) -> None:
        options_of(self._trained_models[0]).balances_experts = self.router_aux_loss_coef > 0

    def create_accelerator_and_postprocess(self) -> None:
        """accelerate would compile the whole model, and again for every new size of a pass."""
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        self._whole_model_compiler, state.dynamo_plugin = state.dynamo_plugin, TorchDynamoPlugin(backend="no")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        compiler = None
        if self.args.torch_compile and self._runs_own_passes:
            compiler = self.args.torch_compile_backend, self.args.torch_compile_mode
        elif self.args.torch_compile:
            self.accelerator.state.dynamo_plugin = self._whole_model_compiler
        self._speed.restart()
        with without_cudnn(), layer_options(self._trained_models + self._frozen_models, compiler=compiler):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with without_cudnn():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self._speed.read(self.args.device) if "loss" in logs else logs, start_time)

    def _within_memory(
        self, model: nn.Module, sequences: Sequences, work: Callable[[int], Result], undivided: int = 0, least: int = 0
    ) -> Result:
        """Compute an optimizer step's gradient, with `work` given the most tokens for a pass.

        If memory runs out, the gradient is thrown away and `work` starts again: with half the tokens, and in the end
        with checkpointing.

        Args:
            undivided: The tokens of a pass that should stay whole unless memory does run out.
            least: The tokens of a pass that must stay whole. By default, the longest entry's.
        """
        trained, least = self._trained_models, least or sequences.longest()
        wanted = undivided or largest_pass(trained[0], sequences, self.args.max_tokens_per_pass)
        can_checkpoint = any(layer.gradient_checkpointing for part in trained for layer in layers_of(backbone(part)))
        with self.accelerator.autocast():
            kept, checkpointed = (tokens_that_fit(trained, True, keeps) for keeps in (True, False))
        enough = undivided or max(min(wanted, LEAST_GOOD_PASS), least)
        keeps = not can_checkpoint or (self._may_keep_activations and kept >= enough)
        tokens = undivided or min(wanted, kept if keeps else checkpointed)

        self._has_met, what = False, "a training pass" if keeps else "a checkpointed training pass"
        try:
            with layer_options(trained, keeps_activations=keeps):
                return within_memory(trained[0], what, tokens, least, work, partial(self._start_step_again, model))
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and keeps and can_checkpoint and self._start_step_again(model)):
                raise
        logger.warning("Memory ran out, so activations are now checkpointed. Results do not change.")
        self._must_checkpoint = True
        release_memory()
        return self._within_memory(model, sequences, work, undivided, least)

    @property
    def _may_keep_activations(self) -> bool:
        """Whoever shards weights is short of memory, and a sharded step cannot be started again."""
        shards = self._has_engine and (engine := engine_of(self.args)) is not None and engine.shards_weights
        return self.args.checkpoints_only_if_needed and not (self._must_checkpoint or shards)

    def _start_step_again(self, model: Any) -> bool:
        """Only while the other processes have seen nothing of this step."""
        if self._has_engine or (self._has_met and self.args.world_size > 1):
            return False
        model.zero_grad()
        if hasattr(model, "require_forward_param_sync"):  # DDP has sent its buffers already
            model.require_forward_param_sync = False
        return True

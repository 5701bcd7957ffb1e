"""What the four trainers have in common: the shared details, and repairs to `Trainer`."""

import dataclasses
import logging
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import TorchDynamoPlugin
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.models.compute.attention import without_cudnn
from trl_tldr.models.compute.layers import layer_options, options_of
from trl_tldr.models.inspection import bare, disable_dropout
from trl_tldr.models.weights.loading import add_pad_token, load_weights
from trl_tldr.models.weights.quantization import keep_4bit_trainable
from trl_tldr.models.weights.sharding import is_sharded, whole_weights
from trl_tldr.trainers.checkpoints import CheckpointingTrainer, checkpoint_to_resume, set_aside_other_runs
from trl_tldr.trainers.engines import engine_of, require_same_engine, running_engine
from trl_tldr.trainers.learner import Learner
from trl_tldr.trainers.publishing import PublishingTrainer
from trl_tldr.trainers.speed import Speedometer

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Config = TypeVar("Config")

OUT_OF_MEMORY = (
    "Memory ran out in step %d. Earlier checkpoints are intact. On several devices, resume with a lower "
    "`max_tokens_per_pass` and with `activation_checkpointing`. LoRA and quantised weights save far more."
)


def as_config(config_class: type[Config], args: Any, model: Any, suffix: str) -> Config:
    """Our config from whatever the caller passed: ours, TRL's own, `TrainingArguments` or nothing."""
    if isinstance(args, config_class):
        return args
    if args is None:
        name = model if isinstance(model, str) else model.config._name_or_path
        values = {"output_dir": f"{name.split('/')[-1]}-{suffix}"}
    else:
        known = {spec.name for spec in dataclasses.fields(config_class) if spec.init}  # type: ignore[arg-type]
        values = {spec.name: getattr(args, spec.name) for spec in dataclasses.fields(args) if spec.name in known}
    return config_class(**values)


def require_one_device_per_process(args: Any) -> None:
    if args.n_gpu > 1:
        raise UserError(
            f"This process sees {args.n_gpu} GPUs, and DataParallel is not supported. To use them all, start it with "
            "`accelerate launch` or `torchrun`; to use one, set CUDA_VISIBLE_DEVICES."
        )


def memory_of(state: Any, owner: str) -> dict[str, Any]:
    """A place for JSON values that checkpoints keep. `Trainer` replaces its state on starting, so ask each time."""
    return state.stateful_callbacks.setdefault("trl_tldr", {}).setdefault(owner, {})


class CommonTrainer(CheckpointingTrainer, PublishingTrainer):
    router_aux_loss_coef = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._held_back: list[Any] = []
        self._speed = Speedometer()
        super().__init__(*args, **kwargs)
        require_one_device_per_process(self.args)
        if (engine := engine_of(self.args)) is not None and not self._has_engine:
            raise UserError(
                f"{engine.name} is asked for, but accelerate does not start it on this hardware, or with `use_cpu`. "
                "Leave it out of the config or the launch command."
            )

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.accelerator, self.args, self.model, self._trained_models)

    @property
    def _has_engine(self) -> bool:
        return running_engine(self.accelerator) is not None

    @property
    def _trained_models(self) -> list[nn.Module]:
        return [self.model]

    @property
    def _frozen_models(self) -> list[nn.Module]:
        return []

    @property
    def _runs_own_passes(self) -> bool:
        return True

    def _apply_common_details(self, model: nn.Module) -> None:
        keep_4bit_trainable(model)
        options_of(self._trained_models[0]).balances_experts = self.router_aux_loss_coef > 0
        if self.args.disable_dropout:
            disable_dropout(model)
        if self.args.dedicated_pad_token:
            tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
            add_pad_token(tokenizer, model)
            for config in (bare(model).config.get_text_config(), getattr(bare(model), "generation_config", None)):
                if config is not None:
                    config.pad_token_id = tokenizer.pad_token_id
            if hasattr(self.data_collator, "pad_token_id"):
                self.data_collator.pad_token_id = tokenizer.pad_token_id

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.decay_all_parameters:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def _whole_step(self, inputs: Item) -> list[Item]:
        """Hold micro-batches back until a step's last, then hand over all of them, to be regrouped by prompt."""
        self._held_back.append(inputs)
        if not self.accelerator.sync_gradients:
            return []
        batches, self._held_back = self._held_back, []
        return batches

    def create_accelerator_and_postprocess(self) -> None:
        """accelerate would compile the whole model, and again for every new size of a pass."""
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        self._whole_model_compiler, state.dynamo_plugin = state.dynamo_plugin, TorchDynamoPlugin(backend="no")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._held_back = []
        if (checkpoint := checkpoint_to_resume(resume_from_checkpoint, self.args)) is not None:
            require_same_engine(checkpoint, self.accelerator)
        self.accelerator.wait_for_everyone()  # each process has looked for its checkpoint
        if self.args.should_save:
            set_aside_other_runs(Path(self.args.output_dir), checkpoint)
        compiler = None
        if self.args.torch_compile and self._runs_own_passes:
            compiler = self.args.torch_compile_backend, self.args.torch_compile_mode
        elif self.args.torch_compile:
            self.accelerator.state.dynamo_plugin = self._whole_model_compiler
        self._speed.restart()
        try:
            with without_cudnn(), layer_options(self._trained_models + self._frozen_models, compiler=compiler):
                return super().train(checkpoint and str(checkpoint), *args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                logger.error(OUT_OF_MEMORY, self.state.global_step + 1)
            raise

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with without_cudnn():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self._speed.read(self.args.device) if "loss" in logs else logs, start_time)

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

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # resumed at `max_steps`, `Trainer` would take one more
            super()._run_epoch(*args, **kwargs)

    def _restore_weights(self, checkpoint: Path) -> bool:
        """Load a checkpoint, or return False to leave it to `Trainer`, which loses Pythia's LM head."""
        if not isinstance(self.model, PreTrainedModel | PeftModel):
            return False
        load_weights(self.model, checkpoint)
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._has_engine or not self._restore_weights(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self._has_engine or not self._restore_weights(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

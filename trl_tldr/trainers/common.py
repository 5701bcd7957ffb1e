"""What the four trainers have in common: the shared details, and repairs to `Trainer`."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.models.inspection import bare, disable_dropout
from trl_tldr.models.weights.loading import add_pad_token, load_weights
from trl_tldr.models.weights.quantization import keep_4bit_trainable
from trl_tldr.trainers.checkpoints import CheckpointingTrainer, checkpoint_to_resume, set_aside_other_runs
from trl_tldr.trainers.passes import PassTrainer
from trl_tldr.trainers.publishing import PublishingTrainer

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


class CommonTrainer(CheckpointingTrainer, PublishingTrainer, PassTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._held_back: list[Any] = []
        super().__init__(*args, **kwargs)
        require_one_device_per_process(self.args)

    def _apply_common_details(self, model: nn.Module) -> None:
        keep_4bit_trainable(model)
        self._ask_for_router_loss()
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

    def _require_finite(self, loss: Tensor) -> Tensor:
        """`Trainer` would apply the update and log the loss as 0."""
        if not torch.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss.item()} at step {self.state.global_step + 1}, so training stopped before that "
                "update. Earlier checkpoints are intact. Try a lower learning rate, or fp32."
            )
        return loss

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._held_back = []
        if (checkpoint := checkpoint_to_resume(resume_from_checkpoint, self.args)) is not None:
            self._require_same_engine(checkpoint)
        self.accelerator.wait_for_everyone()  # each process has looked for its checkpoint
        if self.args.should_save:
            set_aside_other_runs(Path(self.args.output_dir), checkpoint)
        try:
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                logger.error(OUT_OF_MEMORY, self.state.global_step + 1)
            raise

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

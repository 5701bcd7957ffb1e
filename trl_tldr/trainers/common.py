"""What the trainers have in common: the shared details, and repairs to `Trainer`."""

import dataclasses
import logging
import os
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import TorchDynamoPlugin
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.base_trainer import _BaseTrainer
from trl.trainer.utils import create_model_from_path

from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.models.compute.attention import without_cudnn
from trl_tldr.models.compute.layers import layer_options, options_of
from trl_tldr.models.inspection import disable_dropout, unwrap_model
from trl_tldr.models.sharding import is_sharded, unsharded_weights
from trl_tldr.models.weights.loading import add_pad_token, load_weights
from trl_tldr.models.weights.pretrained import require_loadable_generation_config
from trl_tldr.models.weights.quantization import keep_4bit_trainable
from trl_tldr.publish.card_files import write_card
from trl_tldr.publish.tracker_callbacks import repair_trackers
from trl_tldr.rollouts.task import stop_tokens
from trl_tldr.trainers.checkpoints import (
    checkpoint_to_resume,
    require_finite_weights,
    saving_checkpoint,
    set_aside_other_runs,
)
from trl_tldr.trainers.engines import engine_of, require_same_engine, running_engine
from trl_tldr.trainers.interrupts import SaveBeforeInterrupt
from trl_tldr.trainers.learner import Learner
from trl_tldr.trainers.machines import require_joined_tasks, require_shared_folder, spans_machines
from trl_tldr.trainers.publishing import Publisher, card_of, saving_model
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
        name = str(model) if isinstance(model, str | os.PathLike) else model.config._name_or_path
        values = {"output_dir": f"{name.split('/')[-1]}-{suffix}"}
    else:
        known = {spec.name for spec in dataclasses.fields(config_class) if spec.init}  # type: ignore[arg-type]
        values = {spec.name: getattr(args, spec.name) for spec in dataclasses.fields(args) if spec.name in known}
    config = config_class(**values)
    for spec in dataclasses.fields(args) if args is not None else ():
        if not hasattr(config, spec.name):  # a script's subclass has added it, for its own callbacks
            setattr(config, spec.name, getattr(args, spec.name))
    return config


def as_policy(model: Any, quantization_config: Any, args: Any) -> Any:
    """A folder or Hub id is loaded as TRL's trainers load it."""
    if not isinstance(model, str | os.PathLike):
        if quantization_config is not None:
            raise UserError("`quantization_config` needs `model` as a folder or Hub id, and it is loaded already.")
        return model
    options = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    if quantization_config is not None:
        if options.get("quantization_config") is not None:
            raise UserError("`quantization_config` is an argument, and in `model_init_kwargs` too. Give it once.")
        options["quantization_config"] = quantization_config
    if args.world_size > 1 or args.use_cpu:
        options["device_map"] = None
    return create_model_from_path(str(model), **options)


def require_one_device_per_process(args: Any) -> None:
    if args.n_gpu > 1:
        raise UserError(
            f"This process sees {args.n_gpu} GPUs, and DataParallel is not supported. To use them all, start it with "
            "`accelerate launch` or `torchrun`; to use one, set CUDA_VISIBLE_DEVICES."
        )


def memory_of(state: Any, owner: str) -> dict[str, Any]:
    """A place for JSON values that checkpoints keep. `Trainer` replaces its state on starting, so ask each time."""
    return state.stateful_callbacks.setdefault("trl_tldr", {}).setdefault(owner, {})


class CommonTrainer(_BaseTrainer):
    """Only `Trainer`'s hooks are here. The work is done by `learner`, `publishing.py` and `checkpoints.py`."""

    router_aux_loss_coef = 0.0
    _trains_on_chats: bool | None = None  # None if it cannot be told

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._held_back: list[Any] = []
        self._speed = Speedometer()
        super().__init__(*args, **kwargs)
        require_joined_tasks()
        require_one_device_per_process(self.args)
        require_loadable_generation_config(unwrap_model(self._published_model))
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
    def _published_model(self) -> nn.Module:
        return self.model

    @property
    def _taught_stops(self) -> frozenset[int]:
        """The tokens that end the responses of training."""
        if not self._trains_on_chats:
            return frozenset()
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return stop_tokens(tokenizer, None, is_chat=True)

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
            for config in (
                unwrap_model(model).config.get_text_config(),
                getattr(unwrap_model(model), "generation_config", None),
            ):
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
        if self.args.save_strategy != "no" and spans_machines(self.accelerator.num_processes):
            require_shared_folder(Path(self.args.output_dir))  # or it would fail to resume, when that is too late
        if (checkpoint := checkpoint_to_resume(resume_from_checkpoint, self.args)) is not None:
            require_same_engine(checkpoint, self.accelerator)
        self.accelerator.wait_for_everyone()  # each process has looked at its checkpoint
        if self.args.should_save:
            set_aside_other_runs(Path(self.args.output_dir), checkpoint)
        compiler = None
        if self.args.torch_compile and self._runs_own_passes:
            compiler = self.args.torch_compile_backend, self.args.torch_compile_mode
        elif self.args.torch_compile:
            self.accelerator.state.dynamo_plugin = self._whole_model_compiler
        self._speed.restart()
        self.add_callback(interrupts := SaveBeforeInterrupt())
        models = self._trained_models + self._frozen_models
        try:
            with without_cudnn(), layer_options(models, compiler=compiler), interrupts.listening():
                output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                logger.error(OUT_OF_MEMORY, self.state.global_step + 1)
            raise
        finally:
            self.remove_callback(interrupts)
        require_finite_weights(self.model, self.state.global_step)
        return output

    def add_callback(self, callback: Any) -> None:
        """`Trainer` calls this once it has made its trackers, too."""
        super().add_callback(callback)
        repair_trackers(self.callback_handler.callbacks)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with without_cudnn():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self._speed.read(self.args.device) if "loss" in logs else logs, start_time)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # resumed at `max_steps`, `Trainer` would take one more
            super()._run_epoch(*args, **kwargs)

    # Saving and loading

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """`Trainer` saves a sharded model whole only under some of each engine's settings."""
        if not is_sharded(self.model):
            super().save_model(output_dir, _internal_call)
            return
        weights = {name: weight.cpu() for name, weight in unsharded_weights(self.model) if self.args.should_save}
        if self.args.should_save:
            self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        model, folder = self._published_model, Path(output_dir or self.args.output_dir)
        with saving_model(model, folder, self.args, self._taught_stops, state_dict):
            super()._save(output_dir, state_dict)
        if self.args.should_save:
            card_of(self, model, None, None, []).save_facts(folder)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        require_finite_weights(self.model, self.state.global_step)
        with saving_checkpoint(self.args, self.state, self.accelerator):
            super()._save_checkpoint(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the trainer's state comes next, and vouches for every process's files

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

    # The Hub

    @cached_property
    def _publisher(self) -> Publisher:
        trainer = weakref.proxy(self)  # a circle of references would keep a finished trainer's weights in memory
        return Publisher(
            self.args, lambda: trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        )

    def init_hf_repo(self, token: str | None = None) -> None:
        if self.is_world_process_zero():
            self.hub_model_id: Any = self._publisher.open(token)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Upload the model, its tokenizer and its card, and nothing else in the output folder."""
        if self.hub_model_id is None or private:
            self.args.hub_private_repo = self.args.hub_private_repo if private is None else private
            self.init_hf_repo(token=token)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card)
        return self._publisher.push_model(self.hub_model_id, commit_message, blocking, token, revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero():
            self._publisher.push_checkpoint(self.hub_model_id, Path(checkpoint_folder), self.state.global_step)

    def _finish_current_push(self) -> None:
        self._publisher.wait()

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        if self.is_world_process_zero():
            tags = [tags] if isinstance(tags, str) else tags or []
            card = card_of(self, self._published_model, model_name, dataset_name, tags)
            write_card(Path(self.args.output_dir), card.text())

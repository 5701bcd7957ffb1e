"""What the kinds that run a trainer share."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from transformers import ProgressCallback, Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from trl_tldr.audits.cartography import margins_file
from trl_tldr.data.chat.layouts import CHAT
from trl_tldr.data.templates import field_of_prompt
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.fingerprints import Fingerprint, content_name, fingerprint, model_identity
from trl_tldr.models.devices import has_triton
from trl_tldr.models.processes import on_main_process
from trl_tldr.pipeline.context.choosing import SaveBest
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.continuing import Continuity
from trl_tldr.pipeline.context.progress import StageProgress, as_callback, tracker_name
from trl_tldr.pipeline.recipe.fields import checked, field_defaults, field_types, require_known
from trl_tldr.pipeline.recipe.loading import NO_MODEL, Recipe
from trl_tldr.pipeline.stages.base import Need, Stage
from trl_tldr.presets import overlay
from trl_tldr.publish.trackers import finishing
from trl_tldr.records import Metrics
from trl_tldr.runs.folder import RunFolder
from trl_tldr.trainers.checkpoints import newest_checkpoint, writing_to
from trl_tldr.trainers.common import require_one_device_per_process
from trl_tldr.trainers.config import CHECKPOINTING
from trl_tldr.trainers.engines import engine_of
from trl_tldr.trainers.learner import why_layers_cannot_compile

logger = logging.getLogger(__name__)

# A stage starts from the paper's settings, except for these.
STAGE_DEFAULTS: dict[str, Any] = {"bf16": False, "max_length": None, "save_steps": 0.1, "save_total_limit": 2}
STAGE_DEFAULTS |= {"guard": "warn", "record_margins": True}

# Off unless asked for, and of no effect on a model that `from` names.
ONLY_IN_TRAINING = (
    *("length_penalty_limit", "reward_scaling", "omit_longer_than", "kl_target", "length_reward_target", "odin"),
    *("balance_lengths", "max_confidence", "min_confidence", "random_pair_share", "length_regularization", "start"),
    *("teacher", "dynamic_sampling", "demonstrate"),
)

CONFIG_FILES = ("deepspeed", "fsdp_config", "accelerator_config")  # fields that may name a JSON file

# Config fields that a recipe cannot set, each with what to do instead.
NOT_IN_RECIPES = {
    "output_dir": "set the top-level `output_dir`",
    "hub_token": "a recipe is saved with its run; set the HF_TOKEN environment variable",
    "resume_from_checkpoint": "a stage resumes by itself",
    **dict.fromkeys(("max_turns", "tool_timeout"), "set it at the top level"),
    "pad_token": "set `dedicated_pad_token`",
    "sft_model_path": "set `sft.from`",
    "reward_model_path": "set `reward.from`",
    **dict.fromkeys(("model_init_kwargs", "trust_remote_code"), "use the trainers from Python"),
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "set `stages`"),
    **dict.fromkeys(("chat_template_path", "dataset_text_field", "dataset_kwargs", "eos_token"), "use `data`"),
    **dict.fromkeys(("batch_size", "local_batch_size", "micro_batch_size", "world_size"), "set `global_batch_size`"),
    **dict.fromkeys(("mini_batch_size", "local_mini_batch_size"), "set `num_mini_batches`"),
    "num_total_batches": "set `total_episodes` or `max_steps`",
}


class TrainedStage(Stage):
    DATA: ClassVar[str]  # what it trains on: completions, comparisons, feedback, or the prompts of any source
    METRICS: ClassVar[tuple[str, ...]]  # that can pick the best checkpoint
    DEFAULTS: ClassVar[dict[str, Any]] = {}  # beside `STAGE_DEFAULTS`
    CHOICES: ClassVar[dict[str, tuple[str, ...]]] = {}  # of fields that TRL checks only once it trains
    KEYS: ClassVar[dict[str, Any]] = {"from": str | None, "revision": str | None, "start": str | None}
    KEYS |= {"max_train_rows": int | None, "max_eval_rows": int | None, "keep_checkpoints": bool}
    KEYS |= {"choose_on": Literal["train", "validation"] | None}

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> Stage:
        values = cls._read_section(name, recipe)
        fields = cls.config_fields(values) | {"output_dir": str(Path(recipe.output_dir).expanduser() / name)}
        fields |= {"run_name": tracker_name(name, recipe)}
        compiles_if_it_can = fields.get("torch_compile") == "auto" and fields.pop("torch_compile")
        for key in [key for key in fields if key.startswith(CHECKPOINTING)]:  # either name, under any release
            known = next(one for one in CHECKPOINTING if hasattr(cls.CONFIG, one))
            fields[f"{known}_kwargs" if key.endswith("_kwargs") else known] = fields.pop(key)
        if fields.get("hub_strategy", "end") == "end":  # the run pushes when it ends, and only what is fit to publish
            fields["push_to_hub"] = False
        elif fields.get("push_to_hub") and not fields.get("hub_model_id"):  # `Trainer` would take the stage's bare name
            fields["hub_model_id"] = f"{RunFolder(Path(recipe.output_dir).expanduser()).name}-{name}"
        config = cls.CONFIG(**fields)
        if compiles_if_it_can and has_triton(config.device) and not why_layers_cannot_compile(config):
            config.torch_compile, config.torch_compile_backend = True, config.torch_compile_backend or "inductor"
        (stage := cls(name, recipe, values, config)).check_config()
        if values.get("greater_is_better") is None and stage.best_model_metric in stage.minimised_metrics:
            config.greater_is_better = False
        return stage

    @classmethod
    def _read_section(cls, name: str, recipe: Recipe) -> dict[str, Any]:
        section, types = recipe.sections[name], field_types(cls.CONFIG) | cls.KEYS | {"kind": str}
        types |= {"bf16": bool | Literal["auto"] | None, "torch_compile": bool | Literal["auto"]}
        types |= {"activation_checkpointing": bool | None}
        for key in section:
            if key in types and key in NOT_IN_RECIPES:
                raise UserError(f"A recipe cannot set `{name}.{key}`: {NOT_IN_RECIPES[key]}.")
        defaults = cls.CONFIG.paper_values(section) | {
            key: value for key, value in STAGE_DEFAULTS.items() if key in types
        }
        if "response_length" in types and not any("response_length" in keys for keys in recipe.online_sections()):
            defaults |= {"response_length": recipe.response_length} if recipe.response_length else {}
        stated = checked(section, types, name)
        defaults |= _choosing_defaults(name, recipe, stated)
        values = overlay(defaults | cls(name, recipe, stated).own_defaults() | {"seed": recipe.seed}, stated)
        for key in ("max_train_rows", "max_eval_rows"):
            require_above_zero(f"{name}.{key}", values.get(key))
        if values.get("choose_on") and not values.get("load_best_model_at_end"):
            raise UserError(f"`{name}.choose_on` has no effect without `load_best_model_at_end`. Set it to null.")
        if values.get("revision") and not values.get("from"):
            raise UserError(f"`{name}.revision` picks a revision of `{name}.from`, which is not set.")
        for key in ONLY_IN_TRAINING:
            if key in values and values.get("from") and values[key] != field_defaults(cls.CONFIG).get(key):
                raise UserError(f"`{name}.{key}` acts in training, which `{name}.from` skips. Set only one of the two.")
        return values

    def own_defaults(self) -> dict[str, Any]:
        """Beside `STAGE_DEFAULTS`. It is asked before the stage has a config, when `values` are only those stated."""
        return self.DEFAULTS

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"choose_on": self.values.get("choose_on") and "validation"}  # as it once was

    @property
    def best_model_metrics(self) -> tuple[str, ...]:
        return self.METRICS

    @property
    def minimised_metrics(self) -> tuple[str, ...]:
        """Of the `best_model_metrics`. `Trainer` takes more to be better of all but a loss."""
        return ("entropy", "objective/kl")

    @property
    def best_model_metric(self) -> str:
        return (self.config.metric_for_best_model or "").removeprefix("eval_")

    def check_config(self) -> None:
        """Mistakes that TRL and `Trainer` would find only once the stage has started, perhaps hours into a run."""
        config = self.config
        require_one_device_per_process(config)
        if config.max_steps == 0 or (config.max_steps < 0 and config.num_train_epochs == 0):
            raise UserError("it would train for no steps. To use a model as it is, name it with `from`.")
        for field, choices in (self.CHOICES | {"metric_for_best_model": self.best_model_metrics}).items():
            given = value if isinstance(value := getattr(config, field), list) else filter(None, [value])
            words = [word.removeprefix("eval_") for word in given]
            require_known(words, choices, f"{field}: ", f" Choose from {', '.join(choices)}.")
        if absent := set(config.report_to) - set(get_available_reporting_integrations() if config.report_to else ()):
            raise UserError(f"`report_to` names {', '.join(sorted(absent))}, which is not an installed tracker.")
        Trainer.get_optimizer_cls_and_kwargs(config)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=config.learning_rate)
        get_scheduler(config.lr_scheduler_type, optimizer, 1, 10, scheduler_specific_kwargs=config.lr_scheduler_kwargs)

    def check_adapters(self, shards_weights: bool) -> None:
        """Refuse what it cannot do with the recipe's LoRA."""
        if self.recipe.quantization and shards_weights:
            raise UserError("ZeRO-3 and FSDP2 cannot shard quantised weights. Use DDP or ZeRO-2.")

    @property
    def needs(self) -> list[Need]:
        return [] if self.source else self.training_needs()

    def training_needs(self) -> list[Need]:
        labels = [Need("labels", name, ("comparisons",)) for name in self.values.get("labels") or ()]
        reference = [Need("reference", name) for name in [self.values.get("reference")] if name]
        return [Need("start", self.start), *reference, *labels]

    @property
    def reads_prompts(self) -> bool:
        return self.DATA == "prompts"

    @property
    def data_source(self) -> str:
        return self.recipe.data.prompt_source if self.reads_prompts else self.DATA

    @property
    def datasets(self) -> tuple[str, ...]:
        has_only_labels = self.values.get("labels") and getattr(self.recipe.data, self.DATA) is None
        return () if self.source or has_only_labels else (self.data_source,)

    @property
    def learns_from(self) -> tuple[str, ...]:
        return tuple(source for source in self.datasets if source == self.data_source)

    def identities(self) -> dict[str, Any]:
        model, source = self.recipe.model, self.values.get("confidence_from")
        own = {} if self.needs else {"model": model and model_identity(model), "revision": self.recipe.revision}
        own[f"{self.name}.confidence_from"] = source and content_name([margins_file(source)], whole=True)
        return {key: value for key, value in own.items() if value is not None}

    def inputs(self) -> dict[str, Fingerprint]:
        files = {key: self.values.get(key) for key in CONFIG_FILES}
        found = {f"{self.name}.{key}": fingerprint(file) for key, file in files.items() if isinstance(file, str)}
        return found | ({} if self.needs or not self.recipe.model else {"model": fingerprint(self.recipe.model)})

    def require_start(self) -> None:
        if not (self.source or self.needs or self.recipe.model):
            raise UserError(NO_MODEL)

    def check(self, context: Context) -> None:
        self.require_start()
        super().check(context)
        if self.source and self.kind.answers:
            context.require_runs_tokens(self.name)
        for source in self.datasets:
            rows, _ = self._training_rows(context, source)
            if self.trains and source == self.DATA == "comparisons":
                try:
                    self.config.require_fit_for(rows)
                except UserError as error:
                    raise UserError(f"In `{self.name}`: {error}") from error
        if self.trains and self.data_source in self.datasets:
            context.data.rows(self, self.data_source, "validation", as_prompts=self.reads_prompts)
        elif self.trains and self.config.eval_strategy != "no":
            raise UserError(
                f"`{self.name}` has only `labels`, and no rows to evaluate on. Set its `eval_strategy` to no."
            )

    def row_limit(self, source: str) -> int | None:
        """In place of `max_train_rows`, for one of its `datasets`."""
        return None

    def _training_rows(self, context: Context, source: str) -> tuple[Any, Metrics]:
        return context.data.rows(self, source, "train", self.row_limit(source), as_prompts=self.reads_prompts)

    def longest_text(self, context: Context) -> int:
        accounts = (self._training_rows(context, source)[1] for source in self.datasets)
        most = [{name: stats["max"] for name, stats in account["lengths"].items()} for account in accounts]
        response = getattr(self.config, "response_length", None)
        longest = max((own.pop("prompt") + (response or max(own.values(), default=0)) for own in most), default=0)
        if response and self.recipe.data.max_query_length is None:  # longer prompts have been dropped
            return int(min(longest, context.data.positions))
        return longest if response else int(min(longest, self.config.max_length or longest, context.data.positions))

    def run(self, context: Context) -> Metrics:
        return {"from": self.source} | self.adopt(context) if self.source else self.train(context)

    def adopt(self, context: Context) -> Metrics:
        context.policy(self.name)  # fails now, rather than after the stages in between
        return {}

    def train(self, context: Context) -> Metrics:
        raise NotImplementedError

    def trainer_inputs(self, context: Context) -> tuple[dict[str, Any], Metrics]:
        """The arguments that every trainer takes, and the account of its data."""
        train, validation, data = context.data.for_training(self, self.data_source, self.reads_prompts)
        tokenizer = copy.deepcopy(context.tokenizer)  # trainers set its pad token
        inputs = {"args": self.config, "processing_class": tokenizer, "callbacks": self.callbacks(context)}
        return inputs | {"train_dataset": train, "eval_dataset": validation}, data

    def callbacks(self, context: Context) -> list[Any]:
        return [as_callback(given, self.name) for given in context.callbacks]

    @contextmanager
    def trainer(self, trainer_class: Any, **arguments: Any) -> Iterator[Any]:
        try:
            trainer = trainer_class(**arguments)
        except ValueError as error:  # TRL's own checks of its options
            raise UserError(f"In `{self.name}`: {error}") from error
        with finishing(self.config.report_to):
            yield trainer
        trainer.accelerator.free_memory()  # an engine's hooks would keep its models alive

    def resume(self, trainer: Any) -> float:
        """Train, from the newest checkpoint if there is one. Returns the seconds that earlier commands had spent."""
        if len(trainer.get_train_dataloader()) == 0:
            raise UserError(
                f"`{self.name}.dataloader_drop_last` leaves no batch. Turn it off, or lower the batch size."
            )
        if trainer.pop_callback(ProgressCallback) is not None:
            trainer.add_callback(StageProgress(self.name))
        if (checkpoint := on_main_process(lambda: newest_checkpoint(self.config.output_dir))) is not None:
            logger.info("Resuming from %s.", checkpoint)
        if self.config.load_best_model_at_end:
            trainer.add_callback(SaveBest(self.name, self.best_model_metric))
        trainer.add_callback(continuity := Continuity(checkpoint))
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return continuity.earlier_seconds

    def fit(self, trainer: Any, inputs: dict[str, Any]) -> Metrics:
        """Train and save."""
        seconds = self.resume(trainer)
        trainer.model.config.use_cache = True  # `Trainer` turns it off, which would slow down users of the model
        with writing_to(self.config.output_dir):
            trainer.save_model(_internal_call=True)  # pushing comes last, where a failure costs nothing
            trainer.save_state()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry] or trainer.state.log_history
        metrics = {"steps": trainer.state.global_step, "last_log": logs[-1], "seconds": seconds}
        first = inputs["train_dataset"][0]
        metrics |= {"prompt_field": field_of_prompt(first["prompt"])} | ({"is_chat": True} if first.get(CHAT) else {})
        if self.config.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
            metrics["kept_step"] = int(best.rpartition("-")[2])
        return metrics | {
            name: found for name in ("pair_counts", "flat_rewards") if (found := getattr(trainer, name, None))
        }


def _choosing_defaults(name: str, recipe: Recipe, stated: dict[str, Any]) -> dict[str, Any]:
    """What follows from asking for evaluations during training, or for the best checkpoint."""
    keeps_best, defaults = stated.get("load_best_model_at_end"), dict[str, Any]()
    if keeps_best or stated.get("eval_steps"):
        defaults["eval_strategy"] = "steps"
    if keeps_best and stated.get("eval_strategy") == "epoch":  # `Trainer` needs saving and evaluation to match
        defaults["save_strategy"] = "epoch"
    elif keeps_best:
        every = stated.get("eval_steps") or stated.get("save_steps") or STAGE_DEFAULTS["save_steps"]
        defaults |= {"eval_steps": every, "save_steps": every}
    if keeps_best and not _chose_on_validation(RunFolder(Path(recipe.output_dir).expanduser()), name):
        defaults["choose_on"] = "train"
    return defaults


def _chose_on_validation(folder: RunFolder, name: str) -> bool:
    """Whether the stage has saved work from before `choose_on`, which goes on as it began."""
    settings = (folder.record(name) or {}).get("settings", {})
    is_earlier = f"{name}.load_best_model_at_end" in settings and f"{name}.choose_on" not in settings
    return is_earlier and folder.has_saved_work(name)


def check_adapters(recipe: Recipe, stages: list[Stage], on_sharding_engine: bool = False) -> None:
    """Refuse what the stages that are about to train cannot do with the recipe's LoRA."""
    trained = [stage for stage in stages if isinstance(stage, TrainedStage) and stage.trains]
    if recipe.lora is None or not trained:
        return
    if recipe.lora.lora_dropout and all(stage.config.disable_dropout for stage in trained):
        raise UserError(
            "`disable_dropout` would turn `lora.lora_dropout` off. Set it to 0, or `disable_dropout` to false."
        )
    for stage in trained:
        engine = engine_of(stage.config)
        stage.check_adapters(on_sharding_engine or (engine is not None and engine.shards_weights))

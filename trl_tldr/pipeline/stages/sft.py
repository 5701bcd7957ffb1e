"""Supervised fine-tuning on the reference responses, on the winners of label stages, or on what a function writes."""

import logging
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.data.chat.layouts import CHAT, REPLY
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.loading import PROMPT_ID
from trl_tldr.data.pairs import CUT_OFF
from trl_tldr.errors import UserError
from trl_tldr.evaluation.likelihood import eos_loss, summary_loss
from trl_tldr.fingerprints import Fingerprint
from trl_tldr.models.devices import to_device
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import adapter_config
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.environments import environment_settings, tools_of
from trl_tldr.pipeline.recipe.environment import TOOLS, Code, code_named
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import Need, check_stage
from trl_tldr.pipeline.stages.demonstrations import demonstrations
from trl_tldr.pipeline.stages.trained import TrainedStage
from trl_tldr.records import Metrics, Row
from trl_tldr.trainers.sft import SFTConfig, SFTTrainer, join_tokens

logger = logging.getLogger(__name__)

# Base models that learn to stop give EOS a loss of 6 to 19 nats; the deduplicated 70m and 160m Pythias, over 700.
FORBIDDEN_EOS_NATS = 100
SPLITS = {"train": "train_dataset", "validation": "eval_dataset"}


class SFTStage(TrainedStage):
    """Without a `start`, it begins from the recipe's `model`."""

    CONFIG, DATA, METRICS = SFTConfig, "completions", ("loss", "entropy", "mean_token_accuracy")
    CHOICES: ClassVar = {"loss_type": ("nll", "chunked_nll", "dft"), "truncation_mode": ("keep_start", "keep_end")}
    KEYS: ClassVar = TrainedStage.KEYS | {"labels": list[str] | None, "demonstrate": str | None, "tools": TOOLS}

    def check_config(self) -> None:
        super().check_config()
        config = self.config
        if self.reads_prompts and self.values.get("labels"):
            raise UserError("`demonstrate` and `labels` both give its responses. Use a stage for each.")
        if config.packing and config.max_length is None:
            raise UserError("`packing` needs a `max_length`.")
        trl_loss = config.packing or config.padding_free or config.label_smoothing_factor or config.loss_type == "dft"
        if trl_loss and config.loss_average == "sequence":
            raise UserError("packing, label smoothing and the dft loss average by token. Set `loss_average` to token.")

    def own_defaults(self) -> dict[str, Any]:
        if self.reads_prompts and (tools_of(self.recipe, self.name) or self.recipe.environment):
            return {"completion_only_loss": True, "assistant_only_loss": True}  # a result is not the policy's to write
        return {"completion_only_loss": True} if self.values.get("labels") or self.reads_prompts else {}

    @property
    def reads_prompts(self) -> bool:
        return bool(self.values.get("demonstrate"))

    @property
    def _demonstrator(self) -> Code:
        return code_named(self.values["demonstrate"], f"{self.name}.demonstrate", self.recipe.functions)

    def identities(self) -> dict[str, Any]:
        if not self.reads_prompts:
            return super().identities()
        own = {key: value for key, value in environment_settings(self.recipe, self.name).items() if key != "max_turns"}
        return super().identities() | own | {f"{self.name}.demonstrate": self._demonstrator.identity}

    def inputs(self) -> dict[str, Fingerprint]:
        return super().inputs() | (
            {f"{self.name}.demonstrate": self._demonstrator.fingerprint()} if self.reads_prompts else {}
        )

    def _demonstrations(self, context: Context, split: str) -> list[Row]:
        examples, _ = context.data.prompts(self, split)
        return demonstrations(examples, self._demonstrator, f"{self.name}.demonstrate", context.environment(self.name))

    def trainer_inputs(self, context: Context) -> tuple[dict[str, Any], Metrics]:
        inputs, data = super().trainer_inputs(context)
        for split, argument in SPLITS.items() if self.reads_prompts else ():
            name = f"demonstrations-{split}"
            context.save_rows(self, name, self._demonstrations(context, split))
            PartialState().wait_for_everyone()
            rows, data[name] = context.data.from_file(
                self, "completions", context.output_of(self) / f"{name}.jsonl", name
            )
            inputs[argument] = rows.remove_columns(PROMPT_ID)
        return inputs, data

    def training_needs(self) -> list[Need]:
        return super().training_needs() if self.values.get("start") or self.values.get("labels") else []

    def check(self, context: Context) -> None:
        super().check(context)
        for name in self.values.get("labels") or ():
            if CUT_OFF not in (context.folder.metrics(name) or {CUT_OFF: 0}):
                raise UserError(
                    f"An earlier release made `{name}`, and did not note which responses broke off. `{self.name}` "
                    "would learn to end there. Give it a new label stage."
                )
        if self.reads_prompts:
            self._demonstrations(context, "train")
        if self.trains and self.config.assistant_only_loss:
            has_completions = self.DATA in self.datasets
            rows = (
                context.data.rows(self, self.DATA, "train") if has_completions else context.data.prompts(self, "train")
            )
            if not all(rows[0][:].get(CHAT, [None])):
                raise UserError(
                    "`assistant_only_loss` needs conversations. For plain text, use `completion_only_loss`."
                )

    def train(self, context: Context) -> Metrics:
        model = context.policy(self.start) if self.needs else context.policy_in(self.recipe.model, self.recipe.revision)
        model = to_device(model, self.config.device)
        inputs, data = self.trainer_inputs(context)
        if inputs["eval_dataset"] is None:  # it has only labels
            with self.trainer(SFTTrainer, model=model, **inputs) as trainer:
                return self.fit(trainer, inputs) | {"data": data}
        validation = Sequences.of(inputs["eval_dataset"]["prompt_ids"], inputs["eval_dataset"]["completion_ids"])
        masks = None
        if self.config.assistant_only_loss and REPLY in inputs["eval_dataset"].column_names:  # may hold tools' results
            template = ChatEncoder(context.tokenizer, imitates=True)
            masks = [
                join_tokens(template, row)["completion_mask"][len(row["prompt_ids"]) :]
                for row in inputs["eval_dataset"]
            ]
        with context.in_precision_of(self.name):
            before = summary_loss(model, validation, "Response loss before SFT", masks)
        is_plain = CHAT not in inputs["eval_dataset"].column_names
        if is_plain and (nats := eos_loss(model, validation, context.tokenizer.eos_token_id)) > FORBIDDEN_EOS_NATS:
            logger.warning(
                "%s all but forbids EOS (a loss of %.0f nats), and a short SFT will not teach it to stop. Among the "
                "small Pythias, use those without '-deduped'.",
                *(self.recipe.model, nats),
            )
        with self.trainer(SFTTrainer, model=model, **inputs) as trainer:
            trainer.learner.prepare_to_unshard(model)
            metrics = self.fit(trainer, inputs)
            with trainer.learner.unsharded(model) as trained, context.in_precision_of(self.name):
                after = summary_loss(trained, validation, "Response loss after SFT", masks)
        logger.info("Validation loss per response token: %.3f before SFT, %.3f after.", before, after)
        return metrics | {"summary_loss_before": before, "summary_loss_after": after, "data": data}

    def adopt(self, context: Context) -> Metrics:
        """Later stages go on with its adapter, whose shape they cannot change."""
        adapter, lora = adapter_config(*context.location(self.name)), self.recipe.lora
        for key in ("r", "lora_alpha", "use_rslora"):
            if adapter and lora and (saved := getattr(adapter, key, None)) != getattr(lora.peft_config(), key):
                raise UserError(f"The adapter in `{self.name}.from` has `{key}` {saved}. Set `lora.{key}` to that.")
        return super().adopt(context)

    @property
    def _labellers(self) -> list[Any]:
        """The configs of its label stages."""
        return [check_stage(name, self.recipe).config for name in self.values.get("labels") or ()]

    def workload(self, hardware: work.Hardware) -> work.Workload:
        sampled = (config.response_length for config in self._labellers)
        completion = self.recipe.data.max_completion_length or max([work.LONGEST_SUMMARY, *sampled])
        rows, reads_prompt = work.step_size(self.config, hardware), self.config.completion_only_loss is False
        return work.Workload((work.POLICY,), (), rows, completion, reads_prompt=reads_prompt, starts_unsharded=True)

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        read = costs.data.post if self.config.completion_only_loss is False else costs.data.response
        rows = costs.data.posts * bool(self.datasets) + sum(config.pairs for config in self._labellers)
        return work.examples(self, rows, hardware) * (costs.data.post * costs.train_body + read * costs.train_head)


STAGE = SFTStage

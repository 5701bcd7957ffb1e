"""A reward model, trained on comparisons."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from accelerate import PartialState
from transformers import set_seed

from trl_tldr.audits.cartography import FULL_EPOCHS, MARGINS_FILE, cartography
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.devices import to_device
from trl_tldr.models.processes import on_main_process
from trl_tldr.models.scoring import score_all
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import Need
from trl_tldr.pipeline.stages.trained import TrainedStage
from trl_tldr.records import Metrics
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.trainers.centring import center_rewards
from trl_tldr.trainers.checkpoints import remove_checkpoints
from trl_tldr.trainers.odin import require_fit_for_odin
from trl_tldr.trainers.reward import RewardConfig, RewardTrainer

logger = logging.getLogger(__name__)

# How the reward model that measures confidence differs from the one that is kept.
PROBE_SETTINGS: dict[str, Any] = {
    "num_train_epochs": FULL_EPOCHS,
    "max_steps": -1,
    "record_margins": True,
    "center_rewards": False,
    "max_confidence": None,
    "min_confidence": None,
    "push_to_hub": False,
    "report_to": [],
    "balance_lengths": False,
    "balance_bin_width": 10,
    "random_pair_share": 0.0,
}


class RewardStage(TrainedStage):
    """It starts from a policy under a new head, or from another reward model with the head that it has."""

    CONFIG, DATA, METRICS = RewardConfig, "comparisons", ("loss", "accuracy", "margin")
    KEYS: ClassVar = TrainedStage.KEYS | {"labels": list[str] | None, "max_center_rows": int | None}

    def check_config(self) -> None:
        super().check_config()
        require_above_zero("max_center_rows", self.values.get("max_center_rows"))
        if self.values.get("max_center_rows") and not self.config.center_rewards:
            raise UserError("`max_center_rows` has no effect without `center_rewards`. Set it to null.")
        if self.config.odin:
            require_fit_for_odin(self.config, None)

    def training_needs(self) -> list[Need]:
        start, *others = super().training_needs()
        return [start._replace(products=("policy", "reward model")), *others]

    @property
    def datasets(self) -> tuple[str, ...]:
        if self.config.center_rewards and self._centred_on not in super().datasets:
            return (*super().datasets, self._centred_on)
        return super().datasets

    @property
    def _centred_on(self) -> str:
        return "comparisons" if self.recipe.data.comparisons and not self.recipe.data.completions else "completions"

    def row_limit(self, source: str) -> int | None:
        return None if source in super().datasets else self.values.get("max_center_rows")

    def _references(self, context: Context) -> tuple[Any, Metrics]:
        """The reference responses or, in a run without any, the chosen ones."""
        rows, data_stats = context.data.rows(self, self._centred_on, "train", self.values.get("max_center_rows"))
        if self._centred_on == "comparisons":
            rows = rows.rename_columns({"chosen": "completion", "chosen_ids": "completion_ids"})
        return rows, data_stats

    def train(self, context: Context) -> Metrics:
        changes: dict[str, Any] = {}
        if self.recipe.kind_of(self.start).makes == "reward model":
            changes["head_init"] = "default"
        if self.config.truncates_by_confidence and self.config.confidence_from is None:
            changes["confidence_from"] = str(self._with(changes)._measure_confidence(context))
        stage, model = self._with(changes), context.new_reward_model(self.start)
        inputs, data = stage.trainer_inputs(context)
        if self.config.center_rewards:
            inputs["reference_dataset"], data["references"] = self._references(context)
        with stage.trainer(RewardTrainer, model=model, **inputs) as trainer:
            metrics = stage.fit(trainer, inputs) | _offset_of(model) | {"data": data}
        if self.config.record_margins:
            metrics["cartography"] = cartography(list(trainer.margins.rows.values()))
        return metrics

    def _with(self, changes: dict[str, Any]) -> "RewardStage":
        return replace(self, config=replace(self.config, **changes)) if changes else self

    def _measure_confidence(self, context: Context) -> Path:
        """Train a first reward model on all pairs, only for their margins. Returns the folder that holds them."""
        settings = dependencies(self.name, context.stages)
        settings = {
            key: value for key, value in settings.items() if key.removeprefix(f"{self.name}.") not in PROBE_SETTINGS
        }
        name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        folder = context.folder.path / self.name / f"scout-{name}"  # which a larger budget reads too
        if not on_main_process((folder / MARGINS_FILE).is_file):
            logger.info("A first reward model trains for %d epochs, to find each pair's confidence.", FULL_EPOCHS)
            probe_model = self._with(PROBE_SETTINGS | {"output_dir": str(folder)})
            inputs = probe_model.trainer_inputs(context)[0]
            with probe_model.trainer(RewardTrainer, model=context.new_reward_model(self.start), **inputs) as trainer:
                probe_model.resume(trainer)
                if trainer.args.should_save:
                    trainer.margins.write(folder)
                    remove_checkpoints(folder)
            PartialState().wait_for_everyone()
            set_seed(self.config.seed)  # the model that is kept starts the same, whether or not this one just trained
        return folder

    def adopt(self, context: Context) -> Metrics:
        """One without an offset is centred, as a trained one would be."""
        reward = context.reward(self.name)
        if self.config.center_rewards and not _offset_of(reward.model):
            references, _ = self._references(context)
            with context.in_precision_of(self.name):
                center_rewards([reward], references, context.tokenizer, self.config)
        return _offset_of(reward.model)

    def rewards_for(self, context: Context, pairs: RewardInputs, cap: int | None) -> list[float]:
        model = to_device((reward := context.reward(self.name)).model, PartialState().device)
        with context.in_precision_of(self.name):
            return score_all(model, reward.sequences(pairs), cap, f"Pairs under {self.name}")

    def workload(self, hardware: work.Hardware) -> work.Workload:
        return work.Workload((work.SCORER,), (), work.step_size(self.config, hardware), work.longest_pair(self.recipe))

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        pairs = work.examples(self, costs.data.pairs, hardware)
        training = pairs * costs.data.pair(self.config.group_by_prompt) * costs.train_body
        if not self.config.center_rewards:
            return training
        limit = self.values.get("max_center_rows") or self.values.get("max_train_rows")
        references = min(costs.data.posts, limit or costs.data.posts)
        return training + references * costs.data.post * costs.body


def _offset_of(model: Any) -> Metrics:
    return {SCORE_OFFSET: getattr(model.config, SCORE_OFFSET)} if hasattr(model.config, SCORE_OFFSET) else {}


STAGE = RewardStage

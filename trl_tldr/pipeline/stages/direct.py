"""What DPO and KTO share: a policy that learns from given responses, and is held close to a reference."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.errors import UserError
from trl_tldr.evaluation.likelihood import completion_logprobs
from trl_tldr.models.devices import to_device
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.stage import StageSpec
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.trained import TrainedStage
from trl_tldr.records import Metrics
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rollouts.episode import sequences_of


class DirectStage(TrainedStage):
    TRAINER: ClassVar[Any]
    KEYS: ClassVar = TrainedStage.KEYS | {"labels": list[str] | None, "reference": str | None}

    def check_config(self) -> None:
        super().check_config()
        if self.config.sync_ref_model and self.config.precompute_ref_log_probs:
            raise UserError("`sync_ref_model` changes the reference, so `precompute_ref_log_probs` must be false.")

    def check_adapters(self, shards_weights: bool) -> None:
        super().check_adapters(shards_weights)
        if self._own_reference != self.start:
            raise UserError(
                f"With `lora`, {self.kind.title}'s reference is the policy that it starts from. "
                f"Remove `{self.name}.reference`."
            )
        if self.config.sync_ref_model:
            raise UserError(f"With `lora` the reference stays as it starts. Turn `{self.name}.sync_ref_model` off.")

    @property
    def _own_reference(self) -> str:
        return self.values.get("reference") or self.start

    def reference(self, stages: Mapping[str, StageSpec]) -> str:
        return self.name if self.source else stages[self._own_reference].reference(stages)

    def train(self, context: Context) -> Metrics:
        inputs, data = self.trainer_inputs(context)
        reference = None if self.recipe.lora else context.policy(self._own_reference)  # TRL copies an adapter
        with self.trainer(self.TRAINER, model=context.policy(self.start), ref_model=reference, **inputs) as trainer:
            metrics = self.fit(trainer, inputs)
        if PartialState().is_main_process:
            shutil.rmtree(Path(self.config.output_dir, "ref"), ignore_errors=True)  # that copy
        return metrics | {"data": data}

    def rewards_for(self, context: Context, pairs: RewardInputs, cap: int | None) -> list[float] | None:
        if not context.has_result(self._own_reference):
            return None

        def logprobs(name: str) -> list[float]:
            policy = to_device(context.policy(name), PartialState().device)
            with context.in_precision_of(*context.models("policy")):
                return completion_logprobs(policy, sequences_of(pairs.episodes), cap, f"Pairs under {name}")

        ours, reference = logprobs(self.name), logprobs(self._own_reference)
        return [self.config.beta * (own - other) for own, other in zip(ours, reference, strict=True)]

    def workload(self, hardware: work.Hardware) -> work.Workload:
        rows = work.step_size(self.config, hardware)
        return work.Workload((work.POLICY,), (work.POLICY,), rows, work.longest_pair(self.recipe))

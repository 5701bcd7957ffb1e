"""A policy trained on its own responses: PPO, RLOO, GRPO or online DPO."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from os.path import expanduser
from pathlib import Path
from typing import Any, ClassVar

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import Fingerprint, fingerprint, model_identity
from trl_tldr.kinds import DEFAULT_REWARD, DEFAULT_START
from trl_tldr.models.compute.costs import product_operations
from trl_tldr.models.generation.vllm import require_vllm
from trl_tldr.models.weights.adapters import base_of
from trl_tldr.models.weights.loading import config_of, load_policy
from trl_tldr.objectives.algorithms import algorithm_of
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.environments import environment_inputs, environment_settings
from trl_tldr.pipeline.context.rewarding import build_reward, fingerprints_of
from trl_tldr.pipeline.context.saved_rewards import needs_no_reward
from trl_tldr.pipeline.context.upgrade import earlier_default
from trl_tldr.pipeline.recipe.environment import TOOLS
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.rewards import ENTRIES, RewardEntry
from trl_tldr.pipeline.recipe.stage import StageSpec
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.sizing.shapes import parameters_of
from trl_tldr.pipeline.stages.base import Need
from trl_tldr.pipeline.stages.scored import JudgeUse, ScoredStage
from trl_tldr.pipeline.stages.trained import TrainedStage
from trl_tldr.records import TEACHER_ALONE, Metrics
from trl_tldr.rewards.sources import GUARD_REWARD
from trl_tldr.runs.folder import RunFolder
from trl_tldr.trainers.ppo.checks import fit_algorithm
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.guard import Guard, GuardLimits, alarms_of, stopping_alarm
from trl_tldr.trainers.ppo.roles import require_room_for_adapters
from trl_tldr.trainers.ppo.teacher import require_same_vocabulary
from trl_tldr.trainers.ppo.trainer import PPOTrainer

logger = logging.getLogger(__name__)

GUARD_KEY = "guard_reward_model"


class OnlineStage(ScoredStage, TrainedStage):
    CONFIG, DATA = PPOConfig, "prompts"
    METRICS = ("loss", "objective/scores", "objective/rlhf_reward", "objective/kl", "response/eos_rate")
    KEYS: ClassVar = TrainedStage.KEYS | {
        "rewards": ENTRIES,
        "reference": str | None,
        "tools": TOOLS,
        GUARD_KEY: str | dict[str, Any] | None,
    }

    @classmethod
    def config_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        watched = _guard_entry(values)
        return super().config_fields(values) | {GUARD_KEY: watched and watched.source}

    @classmethod
    def _read_section(cls, name: str, recipe: Recipe) -> dict[str, Any]:
        """In a recipe that has no reward, a teacher is all that the stage learns from."""
        keys = recipe.sections[name]
        has_reward_stage = DEFAULT_REWARD in recipe.stages or recipe.sections[DEFAULT_REWARD].get("from")
        has_rewards = keys.get("rewards") or recipe.rewards or has_reward_stage or needs_no_reward(keys)
        if keys.get("teacher") and not has_rewards and "advantage_estimator" not in keys:
            keys = keys | {"advantage_estimator": TEACHER_ALONE}
        return super()._read_section(name, dataclasses.replace(recipe, sections=recipe.sections | {name: keys}))

    def own_defaults(self) -> dict[str, Any]:
        """The paper's score for a response that does not end stands in for a reward model's. Others need none."""
        counted = [entry for entry in self.rewards if self.weight_of.get(entry.name)]
        if not counted or any(entry.is_reward_model for entry in counted):
            return {}
        folder = RunFolder(Path(self.recipe.output_dir).expanduser())
        return {"missing_eos_score": earlier_default(folder, self.name, "missing_eos_score")}

    def check_config(self) -> None:
        super().check_config()
        config = self.config
        dataclasses.replace(config).derive_sizes(prompts=1)
        if config.guard is not None:
            Guard(config.guard, GuardLimits.read(config.guard_limits)).require_fit(config)

    def check_adapters(self, shards_weights: bool) -> None:
        super().check_adapters(shards_weights)
        require_room_for_adapters(self.config)
        if shards_weights:
            raise UserError(f"`{self.name}` shares one backbone among its models, which cannot be sharded. Use ZeRO-2.")

    @property
    def listed_rewards(self) -> list[Any]:
        has_none = self.source or (needs_no_reward(self.values) and not self.values.get("rewards"))
        return [] if has_none else super().listed_rewards

    def training_needs(self) -> list[Need]:
        needs = super().training_needs() + self.reward_needs()
        if self.guard_reward and self.guard_reward.source in self.recipe.sections:
            needs.append(Need(GUARD_KEY, self.guard_reward.source, ("reward model",)))
        if self.values.get("teacher") in self.recipe.sections:
            needs.append(Need("teacher", self.values["teacher"]))
        return needs

    @property
    def outside_teacher(self) -> str | None:
        """Its folder or Hub id, if it is no stage."""
        teacher = self.values.get("teacher")
        return expanduser(teacher) if teacher and teacher not in self.recipe.sections else None

    def _teacher(self, context: Context) -> Any:
        """One from elsewhere has a backbone of its own."""
        name = self.config.teacher
        if name in context.stages and not context.stages[name].source:
            return context.policy(name)
        location = context.location(name) if name in context.stages else (expanduser(name), None)
        return load_policy(*location, **context.frozen_options)

    @property
    def guard_reward(self) -> RewardEntry | None:
        return _guard_entry(self.values)

    @property
    def best_model_metrics(self) -> tuple[str, ...]:
        return (*self.METRICS, *(f"rewards/{entry.name}/mean" for entry in self.rewards))

    @property
    def minimised_metrics(self) -> tuple[str, ...]:
        penalties = (name for name, weight in self.weight_of.items() if weight < 0)
        return (*super().minimised_metrics, *(f"rewards/{name}/mean" for name in penalties))

    def reference(self, stages: Mapping[str, StageSpec]) -> str:
        if self.source:  # taken to come from the SFT model that is named beside it
            return DEFAULT_START if stages[DEFAULT_START].source else self.name
        return self.values.get("reference") or stages[self.start].reference(stages)

    def defaults(self) -> dict[str, Any]:
        own = dict(algorithm_of(self.values).defaults)
        if "cliprange_high" in own and "cliprange" in self.values:  # it then holds on both sides, whatever its value
            own |= {"cliprange": None, "cliprange_high": None}
        return super().defaults() | own

    def identities(self) -> dict[str, Any]:
        teacher = self.outside_teacher
        own = {f"{self.name}.teacher": model_identity(teacher)} if teacher else {}
        return super().identities() | own | environment_settings(self.recipe, self.name)

    def inputs(self) -> dict[str, Fingerprint]:
        found = {} if self.outside_teacher is None else {"teacher": fingerprint(self.outside_teacher)}
        if self.guard_reward and self.config.guard == "stop":  # only then does it decide which step is kept
            found |= fingerprints_of(self.guard_reward, self.recipe)
        found = {f"{self.name}.{key}": own for key, own in found.items()}
        return super().inputs() | found | environment_inputs(self.recipe, self.name)

    def check(self, context: Context) -> None:
        if self.trains and self.config.length_reward_target is not None and self.rewards:
            raise UserError(
                f"`{self.name}.length_reward_target` makes length the only reward. Leave `{self.name}.rewards` out."
            )
        if self.trains and self.config.length_reward_target is None:
            fit_algorithm(self.config, [entry.name for entry in self.rewards])
        if self.outside_teacher:
            config_of(*base_of(self.outside_teacher, None))  # says now if there is no such model
            require_same_vocabulary(context.tokenizer, self.outside_teacher)
        super().check(context)
        if self.trains:
            watched = [self.guard_reward] if self.guard_reward else []
            prompts = context.data.prompts(self, "train")[0]
            self.check_environment(context, prompts[0])
            self.check_rewards(context, prompts, watched)
            if self.config.use_vllm:
                require_vllm(self.recipe.quantization)

    def longest_text(self, context: Context) -> int:
        environment = context.environment(self.name)
        return super().longest_text(context) + (environment.description_length if environment else 0)

    def train(self, context: Context) -> Metrics:
        config, reference, (inputs, data) = self.config, self.reference(context.stages), self.trainer_inputs(context)
        has_other_reference = reference != self.start and (config.needs_reference or self.values.get("reference"))
        if self.start != self.recipe.start:
            logger.info("%s starts from %s, and its KL reference is %s.", self.name, self.start, reference)
        rewards = [build_reward(context, self, entry, beside_policy=True) for entry in self.rewards]
        config.reward_weights = self.reward_weights
        if config.value_init == "reward" and not any(getattr(reward, "shares_tokens", False) for reward in rewards):
            config.value_init = "policy"
        models = {
            "model": context.policy(self.start),
            "ref_model": context.policy(reference) if has_other_reference else None,
            "reward_model": rewards,
            "teacher_model": config.teacher and self._teacher(context),
            "guard_reward": self.guard_reward and build_reward(context, self, self.guard_reward, beside_policy=True),
            "value_model": context.critic(self.start) if config.has_critic and config.value_init is None else None,
        }
        with self.trainer(
            PPOTrainer, **models, **inputs, environment_factory=context.environment(self.name)
        ) as trainer:
            metrics = self.fit(trainer, inputs)
        kept = Path(trainer.state.best_model_checkpoint).name if stopping_alarm(trainer.state) else None
        if kept:
            metrics["kept_step"] = int(kept.rpartition("-")[2])
        if config.guard is not None:
            metrics["guard"] = {"alarms": alarms_of(trainer.state), "kept": kept}
        return metrics | {"episodes": metrics["steps"] * config.batch_size, "data": data}

    def judge_uses(self, context: Context, hardware: work.Hardware) -> list[JudgeUse]:
        if not (judges := [one for one in (*self.rewards, self.guard_reward) if one and one.is_judge and self.trains]):
            return []
        config, rows = self.config, context.data.prompts(self, "train")[0]
        episodes = work.examples(self, len(rows), hardware, config.num_generations, config.total_episodes)
        rounds = config.max_sampling_rounds if config.dynamic_sampling else 1
        return [JudgeUse(entry, rows, episodes * rounds) for entry in judges]

    def workload(self, hardware: work.Hardware) -> work.Workload:
        config, episodes = self.config, work.step_size(self.config, hardware)
        prompts = max(episodes // config.num_generations, 1)
        at_once = min(config.local_rollout_forward_batch_size, episodes)
        held = min(prompts, at_once, math.ceil(2 * at_once / config.num_generations))
        trained = (work.POLICY, work.SCORER) if config.has_critic else (work.POLICY,)
        frozen = [work.POLICY] * (config.needs_reference + (config.teacher in self.recipe.sections))
        return work.Workload(
            trained,
            (*frozen, *[work.SCORER] * len(self.reward_needs())),
            prompts,
            config.num_generations * config.response_length,
            sampled=(held, at_once),
            further_parameters=sum(self.reward_sizes(config.guard_reward_model)) + self._teacher_parameters,
        )

    @property
    def _teacher_parameters(self) -> int:
        return parameters_of(self.outside_teacher) if self.outside_teacher else 0

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        config, epochs = self.config, self.config.num_ppo_epochs
        episodes = work.examples(self, costs.data.posts, hardware, config.num_generations, config.total_episodes)
        rounds = (1 + config.max_sampling_rounds) / 2 if config.dynamic_sampling else 1  # halfway to their bound
        reads = rounds + (not config.updates_once) + config.needs_reference  # sampling, and the scoring passes
        reads += config.teacher in self.recipe.sections
        body = (reads + rounds * len(self.reward_needs())) * costs.body
        body += (1 + config.has_critic) * epochs * costs.train_body
        body += product_operations(self._teacher_parameters)
        head = reads * costs.head + epochs * costs.train_head
        tokens = costs.data.prompt / config.num_generations + costs.data.response
        return episodes * (tokens * body + costs.data.response * head)


def _guard_entry(values: dict[str, Any]) -> RewardEntry | None:
    if (given := values.get(GUARD_KEY)) is None:
        return None
    entry = RewardEntry.read(given, GUARD_KEY)
    if isinstance(given, dict) and "name" in given:
        raise UserError(f"`{GUARD_KEY}` is always logged as `{GUARD_REWARD}`, so it takes no `name`.")
    return dataclasses.replace(entry, name=GUARD_REWARD)


STAGE = OnlineStage

"""What a stage works with: the run's one tokenizer, its data, and the models of earlier stages."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import release_memory
from transformers import AutoModelForCausalLM, set_seed

from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.pairs import write_rows
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import Answers, sample_episodes
from trl_tldr.evaluation.likelihood import kl_to_reference
from trl_tldr.kinds import DEFAULT_START, ORIGINAL, Product
from trl_tldr.models.compute.forward import SCORE_OFFSET, SCORE_SKIPS
from trl_tldr.models.devices import to_device
from trl_tldr.models.generation.sampler import vocabulary_size_of
from trl_tldr.models.inspection import positions_in, require_positions, unwrap_model
from trl_tldr.models.sharding import loading_unsharded
from trl_tldr.models.weights.adapters import Backbone, base_of
from trl_tldr.models.weights.loading import (
    config_of,
    explained,
    load_policy,
    load_reward_model,
    load_tokenizer,
    require_same_tokens,
    saved_end_tokens,
    tokenizer_beside,
)
from trl_tldr.models.weights.merging import merged
from trl_tldr.models.weights.score_heads import scorer_over
from trl_tldr.pipeline.context.environments import environment_for
from trl_tldr.pipeline.context.rows import RunData
from trl_tldr.pipeline.recipe.loading import NO_MODEL, Recipe
from trl_tldr.pipeline.recipe.stage import StageSpec
from trl_tldr.records import Row
from trl_tldr.rewards.scorers import ModelReward
from trl_tldr.rewards.sources import model_reward, reads_same_ids
from trl_tldr.rollouts.environment import Environment
from trl_tldr.rollouts.episode import Episode, Example
from trl_tldr.rollouts.task import Task, stop_tokens
from trl_tldr.runs.folder import RunFolder
from trl_tldr.trainers.engines import half_precision
from trl_tldr.trainers.ppo.critic import CRITIC_FOLDER

AnyStage = TypeVar("AnyStage", bound=StageSpec)
Location = tuple[str, str | None]  # a folder or Hub id, and its revision


def base_model(recipe: Recipe, stages: Mapping[str, StageSpec]) -> Location:
    """The model that gives the run its tokenizer and, with LoRA, its backbone."""
    if recipe.model is not None and not stages[DEFAULT_START].source:
        return recipe.model, recipe.revision
    given = sorted((stage for stage in stages.values() if stage.source), key=lambda stage: not stage.kind.answers)
    if not given:
        raise UserError(NO_MODEL)
    return str(given[0].source), given[0].revision


@dataclass
class Context(Generic[AnyStage]):
    recipe: Recipe
    stages: dict[str, AnyStage]
    folder: RunFolder
    callbacks: Sequence[Any] = ()  # the user's, for every trainer
    pending: list[str] = field(default_factory=list)  # the stages that this command runs, in order
    unanswered: list[str] = field(default_factory=list)  # why, for each pair on which a judge's call failed
    saved_files: list[str] = field(default_factory=list)  # by `save_rows`, for the stage that is at work
    _workspace: RunFolder | None = None
    _backbone: Backbone | None = None
    _has_new_tokens: bool = False  # from a borrowed template
    _frozen_dtype: torch.dtype = torch.float32

    @cached_property
    def tokenizer(self) -> Any:
        """One for the whole run, so that a prompt has the same tokens in every stage."""
        tokenizer = load_tokenizer(*base_model(self.recipe, self.stages))
        if tokenizer.eos_token_id is None:
            raise UserError(f"The tokenizer of '{tokenizer.name_or_path}' has no EOS token, so nothing could end.")
        size = len(tokenizer)
        borrow_template(tokenizer, self.recipe.data.chat_template)
        self._has_new_tokens = len(tokenizer) > size
        if self._has_new_tokens and (self.recipe.lora or self.recipe.start == ORIGINAL):
            raise UserError(
                f"The template of '{self.recipe.data.chat_template}' has control tokens that the model lacks. They "
                "need an sft stage without `lora` to learn them. Or borrow from a chat model of the same family."
            )
        return tokenizer

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Those of training."""
        own = saved_end_tokens(*base_of(*base_model(self.recipe, self.stages)))
        return stop_tokens(self.tokenizer, own, self.recipe.stop_token_ids)

    def check_model(self, longest_text: Callable[[AnyStage], int]) -> None:
        """Refuse an architecture that a later stage could not take, before an earlier one trains. Reads no weights."""
        stages = [self.stages[name] for name in self.pending if self.stages[name].trains]
        if not any(stage.needs for stage in stages):
            return
        source, revision = base_of(*base_model(self.recipe, self.stages))
        config = config_of(source, revision)
        with explained(source), loading_unsharded(), torch.device("meta"), torch.random.fork_rng([]):
            if "SequenceClassification" not in str(config.architectures):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
                for stage in stages:
                    require_positions(model, longest_text(stage))
                if any(stage.kind.makes != "policy" or getattr(stage.config, "has_critic", False) for stage in stages):
                    scorer_over(model)

    @cached_property
    def data(self) -> RunData:
        return RunData(self.stages, self.folder, self.tokenizer, self._positions)

    @property
    def _positions(self) -> float:
        try:
            return positions_in(config_of(*base_of(*base_model(self.recipe, self.stages))))
        except UserError:  # a reward model in the paper's format has no plain config
            return math.inf

    def location(self, name: str) -> Location:
        source = self.stages[name].source
        return (source, self.stages[name].revision) if source else (str(self.folder.path / name), None)

    def require_runs_tokens(self, name: str) -> None:
        require_same_tokens(self.tokenizer, *self.location(name))

    def has_result(self, name: str) -> bool:
        """Or will have, by the time of the evaluation."""
        return bool(self.stages[name].source) or name in self.pending or self.folder.metrics(name) is not None

    def models(self, *products: Product) -> list[str]:
        """The stages with such a result. By default, those with any that can be evaluated."""
        wanted = products or ("policy", "samples", "reward model")
        return [name for name, stage in self.stages.items() if stage.kind.makes in wanted and self.has_result(name)]

    def baseline(self) -> str | None:
        """The policy that gains and KL are measured from: the first SFT model without `labels`, or else `model`."""
        kinds = (DEFAULT_START, ORIGINAL)
        names = [name for name in self.models() if not self.stages[name].values.get("labels")]
        return next((name for kind in kinds for name in names if self.stages[name].kind_name == kind), None)

    @contextmanager
    def working_on(self, stage: StageSpec, workspace: RunFolder | None = None) -> Iterator[None]:
        """A stage's models share one backbone, in its precision. An engine alters it, so none outlives its stage."""
        config = (stage if stage.kind.trains else self.stages[DEFAULT_START]).config
        self._frozen_dtype = half_precision(config) or torch.float32
        self.unanswered, self.saved_files, self._workspace = [], [], workspace
        set_seed(config.seed)  # new heads and adapters are drawn on loading
        try:
            yield
        finally:
            self.release_models()

    def release_models(self) -> None:
        self._backbone = None
        release_memory()

    @property
    def frozen_options(self) -> dict[str, Any]:
        if self.recipe.lora is None:
            return {}
        return {"quantization": self.recipe.quantization, "dtype": self._frozen_dtype}

    @property
    def _shared(self) -> Backbone:
        assert self.recipe.lora is not None
        if self._backbone is None:
            lora = self.recipe.lora.peft_config()
            self._backbone = Backbone(*base_model(self.recipe, self.stages), lora=lora, **self.frozen_options)
        return self._backbone

    def policy(self, name: str) -> Any:
        return self.policy_in(*self.location(name))

    def policy_in(self, source: Any, revision: str | None = None) -> Any:
        if self.recipe.lora is not None:
            return self._shared.policy(source, revision)
        policy = merged(load_policy(source, revision))
        if self.recipe.data.chat_template is not None:
            if len(self.tokenizer) > policy.get_input_embeddings().num_embeddings and self._has_new_tokens:
                policy.resize_token_embeddings(len(self.tokenizer))
            policy.generation_config.eos_token_id = sorted(self.stop_tokens)  # for whoever loads the trained model
        return policy

    def new_reward_model(self, start: str | None) -> Any:
        """One to train: a policy under a new head, or a reward model as it is. None is the recipe's `model`."""
        load = load_reward_model if self.recipe.lora is None else self._shared.reward_model
        source = self.location(start) if start else (str(self.recipe.model), self.recipe.revision)
        model = load(*source, new_head=start is None or self.stages[start].kind.answers)
        return merged(model) if self.recipe.lora is None else model

    def reward(self, name: str, beside_policy: bool = False) -> ModelReward:
        """A reward stage's model, with how it reads."""
        stage, metrics = self.stages[name], self.folder.metrics(name) or {}
        tokenizer = (stage.source and tokenizer_beside(*self.location(name))) or self.tokenizer
        can_share = beside_policy and reads_same_ids(self.tokenizer, tokenizer)
        if self.recipe.lora is not None and (can_share or not stage.source):
            model = self._shared.reward_model(*self.location(name))
        else:
            model = load_reward_model(*self.location(name), **self.frozen_options)
        # A `from` model is never written to, so what the run has decided about it is applied on each load.
        config = unwrap_model(model).config
        if stage.source and stage.config.score_at_eos and not hasattr(config, SCORE_SKIPS):
            setattr(config, SCORE_SKIPS, None)
        if SCORE_OFFSET in metrics and not hasattr(config, SCORE_OFFSET):
            setattr(config, SCORE_OFFSET, metrics[SCORE_OFFSET])
        return model_reward(name, 1.0, model, tokenizer, self.tokenizer)

    def critic(self, name: str) -> Any:
        """The one that was trained with a policy, if there is one."""
        if not (folder := Path(self.location(name)[0], CRITIC_FOLDER)).is_dir():
            return None
        if self.recipe.lora is not None:
            return self._shared.reward_model(str(folder))
        return merged(load_reward_model(str(folder)))

    def environment(self, stage: str) -> Environment | None:
        """What answers the turns of this stage's policy."""
        return environment_for(self.recipe, stage, self.tokenizer)

    def task(self, config: SamplingConfig, stage: str | None = None) -> Task:
        """As in this stage's training, or without one of a single turn.

        Its episodes are scored afterwards, by one reward at a time, so as to hold one model.
        """
        encoder, environment = PromptEncoder(self.tokenizer), self.environment(stage) if stage else None
        return Task(self.tokenizer, encoder, self.stop_tokens, config.response_length, environment=environment)

    def answers(
        self,
        policy: Any,
        examples: Sequence[Example],
        config: SamplingConfig,
        baseline: Any,
        title: str,
        stream: int = 0,
        stage: str | None = None,
        group_size: int = 1,
    ) -> Answers:
        """An episode for each example. Calls with the same `stream` draw the same random numbers.

        Args:
            stage: The one whose tools the policy has, if that is not the `title`.
            group_size: How often each example is repeated.
        """
        policy, seed = to_device(policy, PartialState().device), self.recipe.seed + stream
        task = self.task(config, stage or title)
        with self.in_precision_of(*self.models("policy")):
            episodes = sample_episodes(task, policy, examples, config, seed, f"Sampling {title}", group_size)
        return Answers(episodes, self.divergences(policy, baseline, episodes, config, title))

    def divergences(
        self, policy: Any, baseline: Any, episodes: Sequence[Episode], config: Any, title: str
    ) -> list[float] | None:
        if baseline is None:
            return None
        if baseline is policy:
            return [0.0] * len(episodes)
        cap, size = config.max_tokens_per_pass, vocabulary_size_of(self.tokenizer)
        with self.in_precision_of(*self.models("policy")):
            return kl_to_reference(policy, baseline, episodes, config.kl_temperature, cap, f"KL of {title}", size)

    def in_precision_of(self, *names: str) -> AbstractContextManager[Any]:
        """bf16 if all of these stages that train do so in bf16. Where `from` names every model, if all would."""
        stages = [self.stages[name] for name in names if name in self.stages and self.stages[name].kind.trains]
        deciding = [stage for stage in stages if stage.trains] or stages
        if not (deciding and all(stage.config.bf16 for stage in deciding)):
            return nullcontext()
        return torch.autocast(PartialState().device.type, torch.bfloat16)

    def output_of(self, stage: StageSpec) -> Path:
        """Where the stage at work writes its results. They replace any earlier ones when it has finished."""
        return (self._workspace or self.folder).path / stage.name

    def save_rows(self, stage: StageSpec, name: str, rows: list[Row]) -> None:
        self.saved_files.append(f"{name}.jsonl")
        if PartialState().is_main_process:
            write_rows(self.output_of(stage) / f"{name}.jsonl", rows)

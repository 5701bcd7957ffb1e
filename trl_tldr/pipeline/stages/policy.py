"""A model from elsewhere, which is evaluated beside the run's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.prompts import ForeignPromptEncoder
from trl_tldr.data.tokens import TextEncoder
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import Answers, sample_episodes
from trl_tldr.models.devices import to_device
from trl_tldr.models.weights.loading import has_same_tokens, load_policy, tokenizer_beside
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.environments import environment_for
from trl_tldr.pipeline.recipe.environment import TOOLS
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.records import Metrics
from trl_tldr.rollouts.episode import Episode, Example
from trl_tldr.rollouts.task import Task, stop_tokens

IDS = ("prompt_ids", "completion_ids", "loss_mask", "sampler_logprobs")  # the fields of an episode that go by token


@dataclass
class NoConfig:
    pass


class PolicyStage(Stage):
    """One with a tokenizer of its own reads and writes text. It has no KL, and no stage can start from it."""

    CONFIG = NoConfig
    KEYS: ClassVar = {"from": str, "revision": str | None, "tools": TOOLS}

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> Stage:
        if not (stage := super().build(name, recipe)).source:
            raise UserError(f"`{name}.from` is not set. Name the model: a folder or a Hub id.")
        return stage

    def _own_tokenizer(self, context: Context) -> Any:
        tokenizer = tokenizer_beside(*context.location(self.name))
        pair = context.tokenizer, tokenizer
        if tokenizer is None or not (has_same_tokens(*pair) and has_same_tokens(*pair[::-1])):
            return tokenizer
        has_other_template = (
            context.tokenizer.chat_template and tokenizer.chat_template != context.tokenizer.chat_template
        )
        return tokenizer if has_other_template and tokenizer.chat_template else None

    def _load(self, context: Context) -> Any:
        return load_policy(*context.location(self.name), **context.frozen_options)

    def check_environment(self, context: Context, example: Example) -> None:
        try:
            environment = environment_for(self.recipe, self.name, self._own_tokenizer(context) or context.tokenizer)
        except UserError as error:
            raise UserError(
                f"In `{self.name}`: {error} To evaluate it without tools, set its `tools` to null."
            ) from error
        if environment is not None:
            environment.check(example)

    def run(self, context: Context) -> Metrics:
        self._load(context)  # fails now, rather than after the stages in between
        return {"from": self.source, "has_own_tokenizer": self._own_tokenizer(context) is not None}

    def answer(self, context: Context, examples: Sequence[Example], config: SamplingConfig, baseline: Any) -> Answers:
        if (tokenizer := self._own_tokenizer(context)) is None:
            return context.answers(self._load(context), examples, config, baseline, self.name)
        policy = to_device(self._load(context), PartialState().device)
        stops = stop_tokens(tokenizer, policy.generation_config.eos_token_id)
        environment = environment_for(self.recipe, self.name, tokenizer)
        own = Task(tokenizer, ForeignPromptEncoder(tokenizer), stops, config.response_length, environment=environment)
        with context.in_precision_of(*context.models("policy")):
            episodes = sample_episodes(own, policy, examples, config, self.recipe.seed, f"Sampling {self.name}")
        return Answers(_translated(episodes, own, context.task(config)), None)


def _translated(episodes: list[Episode], own: Task, task: Task) -> list[Episode]:
    """As if the run's tokenizer had written them."""
    prompts, texts = [], []
    for episode in episodes:
        prompt = prompt_of(episode.example) or ""
        prompts.append("\n" if isinstance(prompt, Chat) else prompt)
        # Decoded with the prompt, because some tokenizers drop the space that a text opens with.
        opening = own.tokenizer.decode(list(episode.prompt_ids), skip_special_tokens=True)
        written = tuple(compress(episode.completion_ids, episode.loss_mask))
        texts.append(own.text_of(episode.prompt_ids + written)[len(opening) :])
    translated = []
    for episode, ids in zip(episodes, TextEncoder(task.tokenizer).continuations(prompts, texts), strict=True):
        closed = (*ids, task.tokenizer.eos_token_id) if episode.ended or not ids else tuple(ids)
        plain = task.episode(episode.example, task.encode(episode.example), closed)
        in_our_ids = {name: getattr(plain, name) for name in IDS}
        translated.append(plain if episode.messages is None else replace(episode, **in_our_ids))
    return translated


STAGE = PolicyStage

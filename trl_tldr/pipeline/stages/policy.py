"""A model from elsewhere, which is evaluated beside the run's own."""

from dataclasses import dataclass
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.data.tokens import TextEncoder
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import Answers, generate_summaries
from trl_tldr.models.devices import placed
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import has_same_tokens, load_policy, tokenizer_beside
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.stages.base import Figures, Stage


@dataclass
class NoConfig:
    pass


class PolicyStage(Stage):
    """One with a tokenizer of its own reads and writes text. It has no KL, and no stage can start from it."""

    CONFIG = NoConfig
    KEYS: ClassVar = {"from": str, "revision": str | None}

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> Stage:
        if not (stage := super().build(name, recipe)).source:
            raise UserError(f"`{name}.from` is not set. Name the model: a folder or a Hub id.")
        return stage

    def _own_tokenizer(self, context: Context) -> Any:
        tokenizer = tokenizer_beside(*context.location(self.name))
        pair = context.tokenizer, tokenizer
        return None if tokenizer is None or (has_same_tokens(*pair) and has_same_tokens(*pair[::-1])) else tokenizer

    def _load(self, context: Context) -> Any:
        return load_policy(*context.location(self.name), **context.frozen_options)

    def run(self, context: Context) -> Figures:
        self._load(context)  # fails now, rather than after the stages in between
        return {"from": self.source, "has_own_tokenizer": self._own_tokenizer(context) is not None}

    def answer(self, context: Context, posts: Any, config: SamplingConfig, baseline: Any) -> Answers:
        if (tokenizer := self._own_tokenizer(context)) is None:
            return context.answers(self._load(context), posts, config, baseline, self.name)
        policy, eos = placed(self._load(context), PartialState().device), tokenizer.eos_token_id
        prompts = list(map(tuple, TextEncoder(tokenizer).prompts(list(posts["prompt"]))))
        drawn = generate_summaries(policy, prompts, eos, config, self.recipe.seed, f"Sampling {self.name}")

        # Decoded with the prompt, because some tokenizers drop the space that a text opens with.
        opened = tokenizer.batch_decode(list(map(list, prompts)), skip_special_tokens=True)
        whole = [[*prompt, *response] for prompt, response in zip(prompts, drawn.completions, strict=True)]
        texts = zip(opened, tokenizer.batch_decode(whole, skip_special_tokens=True), strict=True)
        written = [text[len(prompt) :] for prompt, text in texts]
        encoded = TextEncoder(context.tokenizer).continuations(list(posts["prompt"]), written)
        responses = [
            [*ids, context.tokenizer.eos_token_id] if response[-1] == eos or not ids else ids
            for ids, response in zip(encoded, drawn.completions, strict=True)
        ]
        return Answers(Sequences.of(posts["prompt_ids"], responses), None)


STAGE = PolicyStage

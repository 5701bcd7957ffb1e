"""A model from elsewhere, which is evaluated beside the run's own."""

from dataclasses import dataclass
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.tokens import TextEncoder
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import Answers, generate_responses, response_text
from trl_tldr.models.devices import to_device
from trl_tldr.models.generation.sampler import end_tokens
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import has_same_tokens, load_policy, tokenizer_beside
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.running.context import Context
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
        if tokenizer is None or not (has_same_tokens(*pair) and has_same_tokens(*pair[::-1])):
            return tokenizer
        has_other_template = (
            context.tokenizer.chat_template and tokenizer.chat_template != context.tokenizer.chat_template
        )
        return tokenizer if has_other_template and tokenizer.chat_template else None

    def _load(self, context: Context) -> Any:
        return load_policy(*context.location(self.name), **context.frozen_options)

    def run(self, context: Context) -> Figures:
        self._load(context)  # fails now, rather than after the stages in between
        return {"from": self.source, "has_own_tokenizer": self._own_tokenizer(context) is not None}

    def answer(self, context: Context, posts: Any, config: SamplingConfig, baseline: Any) -> Answers:
        if (tokenizer := self._own_tokenizer(context)) is None:
            return context.answers(self._load(context), posts, config, baseline, self.name)
        policy, asked = to_device(self._load(context), PartialState().device), [prompt_of(post) or "" for post in posts]
        stops = end_tokens(policy.generation_config.eos_token_id, tokenizer)
        plain, template = TextEncoder(tokenizer), tokenizer.chat_template and ChatEncoder(tokenizer)
        prompts = [
            tuple(
                template.prompt(prompt) if template and isinstance(prompt, Chat) else plain.prompts([_cue(prompt)])[0]
            )
            for prompt in asked
        ]
        drawn = generate_responses(policy, prompts, stops, config, self.recipe.seed, f"Sampling {self.name}")

        # Decoded with the prompt, because some tokenizers drop the space that a text opens with.
        pairs = zip(prompts, drawn.completions, strict=True)
        written = [response_text(tokenizer, p + r, stops)[len(response_text(tokenizer, p, ())) :] for p, r in pairs]
        encoded = TextEncoder(context.tokenizer).continuations(
            ["\n" if isinstance(p, Chat) else p for p in asked], written
        )
        responses = [
            [*ids, context.tokenizer.eos_token_id] if response[-1] in stops or not ids else ids
            for ids, response in zip(encoded, drawn.completions, strict=True)
        ]
        return Answers(Sequences.of(posts["prompt_ids"], responses), None)


def _cue(prompt: str) -> str:
    """A model without a template goes on with a conversation's transcript."""
    return prompt.answered("").rstrip() if isinstance(prompt, Chat) else prompt


STAGE = PolicyStage

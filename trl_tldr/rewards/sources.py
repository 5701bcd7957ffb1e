"""From what the caller passed as rewards to checked `Reward`s."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from trl_tldr.errors import UserError
from trl_tldr.models.inspection import reads_last_token, unwrap_model
from trl_tldr.models.labels import label_index, labels_text
from trl_tldr.models.scoring import READS_CHATS
from trl_tldr.models.weights.loading import (
    has_same_tokens,
    load_classifier,
    load_reward_model,
    load_tokenizer,
    tokenizer_beside,
)
from trl_tldr.rewards.checks import require_scorer, require_vocabulary
from trl_tldr.rewards.classifier import Classifier
from trl_tldr.rewards.judge import JudgeReward
from trl_tldr.rewards.judge_scorer import JudgeScorer
from trl_tldr.rewards.reading import Reader
from trl_tldr.rewards.scorers import FunctionReward, ModelReward, Reward

GUARD_REWARD = "guard"


def read_rewards(
    sources: list[Any], tokenizer: Any, weights: list[float] | None = None, tokenizers: list[Any] | None = None
) -> list[Reward]:
    """From models, their folders or Hub ids, `Classifier`s, functions and `Reward`s. `tokenizer` is the policy's."""
    weights, tokenizers = weights or [1.0] * len(sources), tokenizers or [None] * len(sources)
    for argument, given in (("reward_weights", weights), ("reward_processing_classes", tokenizers)):
        if len(given) != len(sources):
            raise UserError(f"`{argument}` has {len(given)} entries for {len(sources)} rewards. Give one for each.")
    if not any(weights):
        raise UserError("All `reward_weights` are 0, so there would be nothing to learn.")
    entries = zip(distinct([*map(name_of, sources)]), weights, sources, tokenizers, strict=True)
    return [read_reward(*entry, tokenizer) for entry in entries]


def name_of(source: Any) -> str:
    if isinstance(source, Reward):
        return source.name
    if isinstance(source, Classifier):
        return name_of(source.model) if str(source.label).isdecimal() else str(source.label)
    if isinstance(source, nn.Module):
        return Path(_origin_of(source)).name or "reward_model"
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    function = source.func if isinstance(source, partial) else source
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def distinct(names: list[str]) -> list[str]:
    repeats = ([GUARD_REWARD, *names[:at]].count(name) for at, name in enumerate(names))
    return [f"{name}_{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]


def _origin_of(model: nn.Module) -> str:
    return getattr(unwrap_model(model), "name_or_path", None) or ""


def read_reward(name: str, weight: float, source: Any, own_tokenizer: Any, tokenizer: Any) -> Reward:
    if isinstance(source, Reward):
        return replace(source, name=name, weight=weight)
    if isinstance(source, Classifier):
        return _classifier_reward(name, weight, source, own_tokenizer)
    if isinstance(source, nn.Module):
        _require_one_label(source, name)
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        source, own_tokenizer = load_reward_model(path), own_tokenizer or load_tokenizer(path)
    elif not isinstance(source, nn.Module):
        if not callable(source):
            raise UserError(f"A reward is a model, a model's folder or Hub id, or a function, not {source!r:.80}.")
        if own_tokenizer is not None:
            raise UserError(f"`{name}` is a function, so its entry in `reward_processing_classes` must be None.")
        if isinstance(source, JudgeReward):
            source.grader.model.require_ready()
            return JudgeScorer(name, weight, source)
        return FunctionReward(name, weight, source)
    elif own_tokenizer is None:
        require_scorer(source, "reward_model")
        own_tokenizer = _saved_tokenizer(source, tokenizer)
    return model_reward(name, weight, source, own_tokenizer, tokenizer)


def model_reward(name: str, weight: float, model: Any, own_tokenizer: Any, tokenizer: Any) -> ModelReward:
    shares_tokens = reads_last_token(model) and reads_same_ids(tokenizer, own_tokenizer)
    if shares_tokens:
        require_scorer(model, "reward_model")
    elif unwrap_model(model).can_generate():
        raise UserError(f"The reward `{name}` must be a sequence classifier. Wrap other models in a function.")
    require_vocabulary(model, "reward_model" if shares_tokens else name, own_tokenizer)
    return ModelReward(name, weight, model.eval(), Reader(model, own_tokenizer), shares_tokens)


def _require_one_label(model: nn.Module, name: str) -> None:
    inner = unwrap_model(model)
    if isinstance(inner, PreTrainedModel) and not inner.can_generate() and inner.config.num_labels != 1:
        raise UserError(
            f"The reward `{name}` has the labels {labels_text(inner.config)}. For the probability of one, pass "
            "`trl_tldr.rewards.Classifier(model, label)`. A reward model is loaded with `num_labels=1`."
        )


def _classifier_reward(name: str, weight: float, given: Classifier, own_tokenizer: Any) -> ModelReward:
    """It always reads text, as its own pipeline would. So it is never the critic's start."""
    model = given.model
    if isinstance(model, str | os.PathLike):
        model = load_classifier(os.path.expanduser(model))
    elif not isinstance(model, nn.Module) or unwrap_model(model).can_generate():
        raise UserError(f"A `Classifier` is a sequence classifier, or its folder or Hub id, not {model!r:.80}.")
    origin = _origin_of(model)
    label = label_index(unwrap_model(model).config, given.label, origin or name)
    if own_tokenizer is None and (not origin or (own_tokenizer := tokenizer_beside(origin)) is None):
        raise UserError(
            f"No tokenizer is saved with the classifier `{name}`. Save one, or in Python pass it as "
            "`reward_processing_classes`."
        )
    require_vocabulary(model, name, own_tokenizer)
    reader = Reader(model, own_tokenizer, is_classifier=True)
    return ModelReward(name, weight, model.eval(), reader, shares_tokens=False, label=label, reads=given.reads)


def reads_same_ids(tokenizer: Any, other: Any) -> bool:
    return other is tokenizer or (has_same_tokens(tokenizer, other) and not _unknown_chat_tokens(tokenizer, other))


def _saved_tokenizer(model: nn.Module, tokenizer: Any) -> Any:
    """That of the folder which a model was loaded from, unless it has since trained in the policy's template."""
    origin = _origin_of(model)
    if origin in ("", tokenizer.name_or_path) or (saved := tokenizer_beside(origin)) is None:
        return tokenizer
    if not has_same_tokens(tokenizer, saved):
        raise UserError(
            f"The reward model '{origin}' has another vocabulary than the policy, whose token ids it would misread. "
            "Pass its tokenizer as `reward_processing_classes`."
        )
    return (
        tokenizer if saved.chat_template is None and getattr(unwrap_model(model).config, READS_CHATS, None) else saved
    )


def _unknown_chat_tokens(tokenizer: Any, other: Any) -> list[str]:
    """Added tokens of the first one's chat template, for which the other has no id or another."""
    template, theirs = str(tokenizer.chat_template or ""), other.get_vocab()
    return [
        word for word, number in tokenizer.get_added_vocab().items() if word in template and theirs.get(word) != number
    ]

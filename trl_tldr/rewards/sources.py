"""From what the caller passed as rewards to checked `Reward`s."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from trl_tldr.errors import UserError
from trl_tldr.models.inspection import bare, reads_last_token
from trl_tldr.models.scoring import warn_if_scored_token_is_unknown
from trl_tldr.models.weights.loading import has_same_tokens, load_reward_model, load_tokenizer, tokenizer_beside
from trl_tldr.rewards.checks import require_scorer, require_vocabulary
from trl_tldr.rewards.scorers import FunctionReward, ModelReward, Reward
from trl_tldr.rewards.text import TextReader

logger = logging.getLogger(__name__)

GUARD_REWARD = "guard"


def read_rewards(
    sources: list[Any], tokenizer: Any, weights: list[float] | None = None, tokenizers: list[Any] | None = None
) -> list[Reward]:
    """From models, their folders or Hub ids, and functions. `tokenizer` is the policy's, and `tokenizers` theirs."""
    weights, tokenizers = weights or [1.0] * len(sources), tokenizers or [None] * len(sources)
    for argument, given in (("reward_weights", weights), ("reward_processing_classes", tokenizers)):
        if len(given) != len(sources):
            raise UserError(f"`{argument}` has {len(given)} entries for {len(sources)} rewards. Give one for each.")
    if not any(weights):
        raise UserError("All `reward_weights` are 0, so there would be nothing to learn.")
    entries = zip(_distinct([*map(_name_of, sources)]), weights, sources, tokenizers, strict=True)
    return [read_reward(*entry, tokenizer) for entry in entries]


def _name_of(source: Any) -> str:
    if isinstance(source, nn.Module):
        return getattr(source, "reward_name", None) or Path(_origin_of(source)).name or "reward_model"
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    function = source.func if isinstance(source, partial) else source
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _distinct(names: list[str]) -> list[str]:
    repeats = ([GUARD_REWARD, *names[:at]].count(name) for at, name in enumerate(names))
    return [f"{name}_{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]


def _origin_of(model: nn.Module) -> str:
    return getattr(bare(model), "name_or_path", None) or ""


def read_reward(name: str, weight: float, source: Any, own_tokenizer: Any, tokenizer: Any) -> Reward:
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        source = load_reward_model(path)
        if own_tokenizer is None:
            saved = load_tokenizer(path)
            is_same = has_same_tokens(tokenizer, saved) and not _unknown_chat_tokens(tokenizer, saved)
            own_tokenizer = None if reads_last_token(source) and is_same else saved
    elif not isinstance(source, nn.Module):
        if not callable(source):
            raise UserError(f"A reward is a model, a model's folder or Hub id, or a function, not {source!r:.80}.")
        if own_tokenizer is not None:
            raise UserError(f"`{name}` is a function, so its entry in `reward_processing_classes` must be None.")
        return FunctionReward(name, weight, source)
    elif own_tokenizer is None:
        _require_policys_tokens(source, tokenizer)

    if own_tokenizer is None or (own_tokenizer is tokenizer and reads_last_token(source)):
        require_scorer(source, "reward_model")
        require_vocabulary(source, "reward_model", tokenizer)
        warn_if_scored_token_is_unknown(source, tokenizer.eos_token_id)
        return ModelReward(name, weight, source.eval())
    if bare(source).can_generate() or bare(source).config.num_labels != 1:
        raise UserError(f"The reward `{name}` must be a sequence classifier with one label. Wrap others in a function.")
    require_vocabulary(source, name, own_tokenizer)
    return ModelReward(name, weight, source.eval(), TextReader(source, own_tokenizer))


def _require_policys_tokens(model: nn.Module, tokenizer: Any) -> None:
    origin = _origin_of(model)
    saved = tokenizer_beside(origin) if origin not in ("", tokenizer.name_or_path) else None
    if saved is not None and not has_same_tokens(tokenizer, saved):
        raise UserError(
            f"The reward model '{origin}' has another vocabulary than the policy, whose token ids it would misread. "
            "Pass its tokenizer as `reward_processing_classes`."
        )
    if saved is not None and (unknown := _unknown_chat_tokens(tokenizer, saved)):
        logger.warning(
            "The reward model '%s' does not know the policy's chat tokens %s. If prompts hold them, pass its tokenizer "
            "as `reward_processing_classes`.",
            *(origin, ", ".join(unknown)),
        )


def _unknown_chat_tokens(tokenizer: Any, other: Any) -> list[str]:
    """Added tokens of the first one's chat template, for which the other has no id or another."""
    template, theirs = str(tokenizer.chat_template or ""), other.get_vocab()
    return [
        word for word, number in tokenizer.get_added_vocab().items() if word in template and theirs.get(word) != number
    ]

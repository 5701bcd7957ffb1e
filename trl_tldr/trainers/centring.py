"""Centring a reward model: finding the offset at which reference completions average a score of 0."""

from contextlib import nullcontext
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import nn

from trl_tldr.data.references import encode_references
from trl_tldr.models.compute.forward import SCORE_OFFSET, score_offset
from trl_tldr.models.devices import onloaded, was_placed_on_loading
from trl_tldr.models.inspection import unwrap_model
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rewards.scorers import ModelReward
from trl_tldr.rollouts.episode import Episode, episodes_from_data
from trl_tldr.rollouts.task import Task, stop_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def center_scores(model: nn.Module, references: Sequences, args: Any) -> None:
    """Store the offset in the model's config. `references` are in its own token ids, and `args` is a trainer's."""
    title = None if args.disable_tqdm else "Centring"
    mean = fmean(score_all(model, references, args.max_tokens_per_pass, title))
    setattr(unwrap_model(model).config, SCORE_OFFSET, score_offset(model) + mean)


def center_rewards(rewards: list[ModelReward], dataset: Any, tokenizer: "PreTrainedTokenizerBase", args: Any) -> None:
    """Centre finished models, which may have other tokenizers or templates than the policy's `tokenizer`."""
    inputs = RewardInputs(_reference_episodes(dataset, tokenizer), tokenizer)
    for reward in rewards:
        with nullcontext() if was_placed_on_loading(reward.model) else onloaded(reward.model, args.device):
            center_scores(reward.model, reward.sequences(inputs), args)


def _reference_episodes(dataset: Any, tokenizer: "PreTrainedTokenizerBase") -> list[Episode]:
    prompts, completions, texts = encode_references(dataset, tokenizer)
    if texts is not None:
        return episodes_from_data(list(dataset), Sequences(prompts, completions), texts)
    # Bare ids are read as if the policy had sampled them.
    task = Task(tokenizer, itemgetter("prompt_ids"), stop_tokens(tokenizer, None), max_new_tokens=0)
    return list(map(task.episode, dataset, prompts, completions))


def forget_centring(model: nn.Module) -> None:
    """An offset holds only for the weights that it was taken on."""
    vars(unwrap_model(model).config).pop(SCORE_OFFSET, None)

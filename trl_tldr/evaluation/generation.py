"""A policy's episodes outside training, and the rows that are saved of them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from transformers import set_seed

from trl_tldr.data.loading import PROMPT_ID
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import vocabulary_size_of
from trl_tldr.models.processes import across_processes
from trl_tldr.models.scoring import progress_bar
from trl_tldr.records import Row
from trl_tldr.rollouts.episode import Episode, Example, asked_in
from trl_tldr.rollouts.rollout import Sampling, rollout
from trl_tldr.rollouts.task import Task


class Answers(NamedTuple):
    episodes: list[Episode]
    kls: list[float] | None  # of each, to the policy that gains are measured from


def sample_episodes(
    task: Task, policy: nn.Module, examples: Sequence[Example], config: SamplingConfig, seed: int, title: str | None
) -> list[Episode]:
    """One for each example. With one seed, every policy draws the same random numbers, which sharpens a comparison."""
    limits = config.batch_size, config.max_tokens_per_pass, config.max_cache_tokens
    sampler = NativeSampler(policy, *limits, vocabulary_size_of(task.tokenizer))

    def sample(share: range) -> list[Episode]:
        if task.environment is not None:
            set_seed((seed + share.start) % 2**32)  # so that an environment's `reset` draws alike for every policy
        with progress_bar(title, len(share)) as bar:
            sampling = Sampling(config.temperature, [seed], first=share.start, progress=bar.update)
            return rollout(task, sampler, examples[share.start : share.stop], sampling)

    return across_processes(sample, len(examples))


def saved_row(episode: Episode) -> Row:
    """`summary` holds the response, whatever the task."""
    example = episode.example
    row = {"post_id": example[PROMPT_ID], "prompt": asked_in(example)}
    if "completion" in example:
        row["reference"] = example["completion"]
    return (
        row | {"summary": episode.completion, "tokens": episode.length, "ended": episode.ended} | episode.conversation
    )

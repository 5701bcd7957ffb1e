"""From examples to scored episodes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from trl_tldr.models.generation.sampler import Sampler, draw_noise
from trl_tldr.rollouts.conversation import Conversations
from trl_tldr.rollouts.episode import Episode, Example
from trl_tldr.rollouts.task import Task


@dataclass(frozen=True)
class Sampling:
    """
    Args:
        seed: With an example's number, it decides the random numbers of that example's response.
        first: The number of the first example, where each process samples a part of them.
        progress: Is told how many more responses have ended.
    """

    temperature: float
    seed: Sequence[int]
    first: int = 0
    progress: Callable[[int], object] | None = None


def rollout(
    task: Task,
    sampler: Sampler,
    examples: Sequence[Example],
    sampling: Sampling,
    timer: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> list[Episode]:
    """One episode for each example. Equal prompts are computed once, so repeat an example to get a group.

    A task with an environment needs a sampler that also takes a `Replier`.
    """
    with timer("sample"):
        episodes = _sample(task, sampler, examples, sampling)
    with timer("score"):
        return episodes if task.rewards is None else task.rewards.score(episodes)


def _sample(task: Task, sampler: Any, examples: Sequence[Example], sampling: Sampling) -> list[Episode]:
    noise = draw_noise(sampling.first + len(examples), task.max_new_tokens, sampling.seed)[sampling.first :]
    options = noise, sampling.temperature, task.stop_token_ids
    if task.environment is not None:
        with task.environment.scope():
            conversations = Conversations(task, task.environment, list(examples))
            prompts = [conversation.prompt_ids for conversation in conversations.all]
            return conversations.episodes(sampler.sample(prompts, *options, sampling.progress, conversations))

    prompts = [task.encode(example) for example in examples]
    responses = sampler.sample(prompts, *options, sampling.progress)
    return [
        task.episode(example, prompt, response.tokens, response.logprobs)
        for example, prompt, response in zip(examples, prompts, responses, strict=True)
    ]

"""Multiply-adds in the linear layers of a GPT-NeoX model: a measure of work that does not depend on the machine.

The baseline computes each sequence whole and without padding, with logits at every position.
"""

from typing import NamedTuple

TRAINING = 3  # a forward pass, and a backward pass of twice its cost


class Shape(NamedTuple):
    width: int
    layers: int
    vocabulary: int = 50304
    heads: int = 8

    @property
    def body(self) -> int:
        return 12 * self.width**2 * self.layers

    @property
    def mlp(self) -> int:
        return 8 * self.width**2

    @property
    def head(self) -> int:
        return self.width * self.vocabulary


PYTHIAS = {"70m": Shape(512, 6), "1B": Shape(2048, 16), "6.9B": Shape(4096, 32, 50432, 32)}


class Group(NamedTuple):
    """Token counts of a prompt and of the completions that share it in one pass."""

    prompt: int
    distinct: list[int]
    every: list[int]  # a summary that is in several pairs is listed for each


def shared_pass(shape: Shape, group: Group, reads: str) -> int:
    """One forward pass of ours that reads `logprobs`, `values` or `scores`."""
    tokens, count = sum(group.distinct), len(group.distinct)
    places = {"logprobs": 1 + tokens - count, "values": 1 + tokens, "scores": count}[reads]
    body = (group.prompt + tokens) * (shape.body - shape.mlp) + places * shape.mlp
    return body + (tokens * shape.head if reads == "logprobs" else 0)


def ours(stage: str, shape: Shape, group: Group, ppo_epochs: int = 4) -> int:
    logprobs, values, scores = (shared_pass(shape, group, reads) for reads in ("logprobs", "values", "scores"))
    later_tokens = sum(group.every) - len(group.every)
    sampling = (
        group.prompt * (shape.body - shape.mlp) + shape.mlp + shape.head + later_tokens * (shape.body + shape.head)
    )
    return {
        "sft": TRAINING * logprobs,
        "reward": TRAINING * scores,
        "dpo": (1 + TRAINING) * logprobs,
        "ppo": sampling + 2 * logprobs + scores + ppo_epochs * TRAINING * (logprobs + values),
    }[stage]


def baseline(stage: str, shape: Shape, group: Group, ppo_epochs: int = 4) -> int:
    tokens = group.prompt * len(group.every) + sum(group.every)
    scorer, policy = tokens * shape.body, tokens * (shape.body + shape.head)
    sampling = scorer + sum(group.every) * shape.head
    return {
        "sft": TRAINING * policy,
        "reward": TRAINING * scorer,
        "dpo": (1 + TRAINING) * policy,
        "ppo": sampling + policy + 2 * scorer + ppo_epochs * TRAINING * (policy + scorer),
    }[stage]


def ratio(stage: str, shape: Shape, groups: list[Group], padded: bool = False) -> float:
    """With `padded`, the baseline fills prompts and responses to the longest, as TRL's PPO does in a large rollout."""
    theirs = groups
    if padded:
        prompt, response = max(group.prompt for group in groups), max(max(group.every) for group in groups)
        theirs = [Group(prompt, [], [response] * len(group.every)) for group in groups]
    return sum(baseline(stage, shape, group) for group in theirs) / sum(ours(stage, shape, group) for group in groups)

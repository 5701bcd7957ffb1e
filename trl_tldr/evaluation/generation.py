"""Summaries from a policy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from trl_tldr.data.loading import POST
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.figures import Row
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.processes import across_processes
from trl_tldr.models.scoring import progress_bar
from trl_tldr.models.sequences import Sequences, Tokens


class Answers(NamedTuple):
    sequences: Sequences
    kls: list[float] | None  # of each response, to the policy that gains are measured from


def generate_summaries(
    policy: nn.Module,
    prompts: Sequence[Tokens],
    eos_token_id: int,
    config: SamplingConfig,
    seed: int,
    title: str | None,
) -> Sequences:
    """One per prompt. With one seed, every policy draws the same random numbers, which sharpens a paired comparison."""
    noise = draw_noise(len(prompts), config.response_length, [seed])
    sampler = NativeSampler(policy, config.batch_size, config.max_tokens_per_pass, config.max_cache_tokens)

    def generate(rows: range) -> list[Tokens]:
        share = slice(rows.start, rows.stop)
        with progress_bar(title, len(rows)) as bar:
            responses = sampler.sample(prompts[share], noise[share], config.temperature, [eos_token_id], bar.update)
        return [response.tokens for response in responses]

    return Sequences(list(prompts), across_processes(generate, len(prompts)))


def summary_rows(posts: Sequence[Row], sequences: Sequences, tokenizer: Any) -> list[Row]:
    """From a post, with its `prompt` and `completion`, for each summary."""
    return [
        {"post_id": post[POST], "prompt": post["prompt"], "reference": post["completion"]}
        | {"summary": tokenizer.decode(list(tokens), skip_special_tokens=True)}
        | {"tokens": len(tokens), "ended": tokens[-1] == tokenizer.eos_token_id}
        for post, tokens in zip(posts, sequences.completions, strict=True)
    ]

"""Responses from a policy."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from trl_tldr.audits.metrics import Row
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.loading import POST
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise, end_tokens
from trl_tldr.models.processes import across_processes
from trl_tldr.models.scoring import progress_bar
from trl_tldr.models.sequences import Sequences, Tokens


class Answers(NamedTuple):
    sequences: Sequences
    kls: list[float] | None  # of each response, to the policy that gains are measured from


def generate_responses(
    policy: nn.Module,
    prompts: Sequence[Tokens],
    stop_tokens: Collection[int],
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
            responses = sampler.sample(prompts[share], noise[share], config.temperature, stop_tokens, bar.update)
        return [response.tokens for response in responses]

    return Sequences(list(prompts), across_processes(generate, len(prompts)))


def run_stop_tokens(listed: Any, tokenizer: Any, online_sections: Iterable[Row]) -> set[int]:
    """The model's own, and those that a recipe's online stages add."""
    stops = end_tokens(listed, tokenizer)
    for keys in online_sections:
        stops |= {
            token for token in (keys.get("stop_token_id"), *(keys.get("stop_token_ids") or ())) if token is not None
        }
    return stops


def response_text(tokenizer: Any, tokens: Tokens, stop_tokens: Collection[int]) -> str:
    """Some templates end a turn with an added token that they do not call special."""
    is_marker = tokens[-1] in stop_tokens and tokens[-1] in tokenizer.added_tokens_decoder
    return tokenizer.decode(list(tokens[:-1] if is_marker else tokens), skip_special_tokens=True)


def sample_rows(posts: Sequence[Row], sequences: Sequences, tokenizer: Any, stop_tokens: Collection[int]) -> list[Row]:
    """From a row of the data for each response. `summary` holds the response, whatever the task."""
    return [
        {"post_id": post[POST], "prompt": prompt_of(post)}
        | ({"reference": post["completion"]} if "completion" in post else {})
        | {"summary": response_text(tokenizer, tokens, stop_tokens)}
        | {"tokens": len(tokens), "ended": tokens[-1] in stop_tokens}
        for post, tokens in zip(posts, sequences.completions, strict=True)
    ]

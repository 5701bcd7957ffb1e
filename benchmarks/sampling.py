"""The sampler beside transformers' `generate`, on long answers to questions. See docs/speed.md."""

import argparse
import json
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoTokenizer

from trl_tldr import PPOConfig, load_policy
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise


def by_generate(
    model: Any, tokenizer: Any, prompts: list[list[int]], size: int, options: argparse.Namespace
) -> list[int]:
    """The responses' lengths. Prompts come shortest first, which spares `generate` padding."""
    lengths, settings = [], {"do_sample": True, "temperature": options.temperature, "top_k": 0, "top_p": 1.0}
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt").to(model.device)
        output = model.generate(**batch, **settings, max_new_tokens=options.length, eos_token_id=tokenizer.eos_token_id)
        for row in output[:, batch["input_ids"].shape[1] :].tolist():
            lengths.append(row.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in row else len(row))
    return lengths


def by_sampler(
    model: Any, tokenizer: Any, prompts: list[list[int]], size: int, options: argparse.Namespace
) -> list[int]:
    noise, stops = draw_noise(len(prompts), options.length, [options.seed]), [tokenizer.eos_token_id]
    responses = NativeSampler(model, size).sample([*map(tuple, prompts)], noise, options.temperature, stops)
    return [len(response.tokens) for response in responses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="JSON lines with a `question`, as GSM8K has")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=16, help="questions")
    parser.add_argument("--responses", type=int, default=8, help="to each")
    parser.add_argument("--length", type=int, default=256, help="most tokens in a response")
    parser.add_argument("--temperature", type=float, default=PPOConfig.temperature)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[16, 32, 64, 128], help="for `generate`")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = load_policy(options.model).to(PartialState().device)
    with options.questions.open() as file:
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in islice(file, options.count)]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    prompts = [prompt for prompt in sorted(encoded, key=len) for _ in range(options.responses)]

    print("| Sampler | Batch size | Seconds | Tokens | Tokens a second |\n|---|---|---|---|---|")
    runs = [("trl_tldr", by_sampler, PPOConfig.local_rollout_forward_batch_size)]
    seconds, rates = [], []
    for name, sample, size in runs + [("generate", by_generate, size) for size in options.batch_sizes]:
        torch.manual_seed(options.seed)
        started = time.perf_counter()
        tokens = sum(sample(model, tokenizer, prompts, size, options))
        seconds.append(time.perf_counter() - started)
        rates.append(tokens / seconds[-1])
        print(f"| {name} | {size} | {seconds[-1]:.1f} | {tokens:,} | {rates[-1]:.0f} |", flush=True)
    if options.batch_sizes:
        by_time, by_rate = min(seconds[1:]) / seconds[0], rates[0] / max(rates[1:])
        print(f"\nAgainst `generate` at its best: {by_time:.2f}× by time, and {by_rate:.2f}× by tokens a second.")


if __name__ == "__main__":
    main()

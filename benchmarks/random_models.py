"""Models, a tokenizer and posts that need no download."""

import json
import math
import random
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from arithmetic import Shape
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPTNeoXConfig, GPTNeoXForSequenceClassification, PreTrainedTokenizerFast

TEMPERATURE = 0.7  # PPO's default
TOKENS_PER_EOS = 50  # which, cut at 53 tokens, makes responses average 33, about what real summaries do
WORDS = 50_000
# Deciles of the lengths in tokens, in 2,494 posts of the TL;DR dataset. The shortest is raised to keep the mean.
PROMPT_DECILES = [140, 216, 251, 283, 312, 345, 375, 407, 438, 472, 512]
SUMMARY_DECILES = [23, 26, 27, 29, 31, 33, 34, 37, 40, 44, 50]


def _config(shape: Shape, tokenizer: Any) -> GPTNeoXConfig:
    sizes = {"hidden_size": shape.width, "intermediate_size": 4 * shape.width, "num_hidden_layers": shape.layers}
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return GPTNeoXConfig(vocab_size=shape.vocabulary, num_attention_heads=shape.heads, num_labels=1, **sizes, **tokens)


@torch.no_grad()
def random_policy(shape: Shape, tokenizer: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A Pythia of this shape that picks EOS once in `TOKENS_PER_EOS` tokens, and the others about evenly."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(_config(shape, tokenizer), dtype=dtype)
    norm, head = model.gpt_neox.final_layer_norm, model.get_output_embeddings().weight
    norm.weight[0], norm.bias[0] = 0, 1  # the head's first input is now always 1
    head *= 0.01
    head[tokenizer.eos_token_id, 0] = TEMPERATURE * math.log((shape.vocabulary - 1) / (TOKENS_PER_EOS - 1))
    return model


def random_scorer(shape: Shape, tokenizer: Any) -> Any:
    torch.manual_seed(0)
    return GPTNeoXForSequenceClassification(_config(shape, tokenizer))


def word_tokenizer() -> Any:
    """Each of `w0`, `w1`, ... is one token."""
    vocabulary = ["<eos>", "[PAD]", *(f"w{number}" for number in range(WORDS))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="[PAD]")


def write_random_posts(folder: Path, posts: int) -> tuple[str, str]:
    """Summaries and comparisons of random words, with TL;DR's lengths and about its 3.4 pairs to a post."""
    generator = random.Random(0)

    def text(deciles: list[int]) -> str:
        length = round(np.interp(10 * generator.random(), range(11), deciles))
        return " ".join(f"w{generator.randrange(WORDS)}" for _ in range(length))

    def summary() -> str:
        return text([length - 1 for length in SUMMARY_DECILES])  # and EOS

    for split, count in (("train", posts), ("validation", 64)):
        prompts = [text(PROMPT_DECILES) for _ in range(count)]
        summaries = [{"prompt": prompt, "completion": summary()} for prompt in prompts]
        comparisons = [
            {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            for prompt in prompts
            for chosen, rejected in combinations([summary() for _ in range(generator.choice([2, 4]))], 2)
        ]
        for name, rows in (("summaries", summaries), ("comparisons", comparisons)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "summaries"), str(folder / "comparisons")

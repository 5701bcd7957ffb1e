"""Tokenizers, files and reference values that the data tests share."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from trl_tldr.data import DataConfig, load_comparisons, load_completions

REDDIT = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
PROMPT_ID = {"subreddit": "cats", "title": "Help", "post": "My cat sings.\n\nAll night."}
PROMPT = "SUBREDDIT: r/cats\n\nTITLE: Help\n\nPOST: My cat sings.\n\nAll night.\n\nTL;DR:"
ROW = {**PROMPT_ID, "summary": "Loud cat."}


@cache
def pythia():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")


@cache
def sentencepiece_style():
    """Marks the start of every text as a word start, and wraps it in BOS and EOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=list(map(chr, range(33, 127))), show_progress=False
    )
    backend.train_from_iterator([PROMPT + " Loud cat. :)"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


class CountingTokenizer:
    """Pythia's tokenizer, recording each batch of texts."""

    def __init__(self):
        self.batches = []

    def __call__(self, texts, **options):
        self.batches.append(texts)
        return pythia()(texts, **options)

    def __getattr__(self, name):
        return getattr(pythia(), name)

    @property
    def characters(self):
        return sum(len(text) for batch in self.batches for text in batch)


def ids(text):
    return pythia()(text)["input_ids"]


def raw_pair(first=" Loud cat.", second=" Dog.", choice=0, info=PROMPT_ID, **extra):
    pair = [{"text": first, "policy": "ref"}, {"text": second, "policy": "ppo"}]
    return {"info": info, "summaries": pair, "choice": choice, **extra}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_jsonl(path):
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def summaries_from(source, tokenizer=None, split="train", **settings):
    config = DataConfig(completions=str(source), **{"validation_fraction": 0.0} | settings)
    return load_completions(config, tokenizer or pythia(), split)


def comparisons_from(source, tokenizer=None, split="train", **settings):
    config = DataConfig(comparisons=str(source), **{"validation_fraction": 0.0} | settings)
    return load_comparisons(config, tokenizer or pythia(), split)


def summaries(folder, rows, **settings):
    return summaries_from(write_jsonl(folder / "rows.jsonl", rows), **settings)


def comparisons(folder, rows, **settings):
    return comparisons_from(write_jsonl(folder / "pairs.jsonl", rows), **settings)


def real_data(name):
    if not os.environ.get("TRL_TLDR_DATA"):
        pytest.skip("set TRL_TLDR_DATA to the folder of real TL;DR data")
    return Path(os.environ["TRL_TLDR_DATA"]) / name

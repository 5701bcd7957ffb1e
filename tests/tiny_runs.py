"""A tiny base model and recipe, for whole runs through the command line."""

import json
from pathlib import Path

import pytest
import tiny
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import trl_tldr.data
from trl_tldr.cli import main

SAMPLE = Path(trl_tldr.data.__file__).parent / "sample"
RECIPE = """
extends: quickstart
model: {model}
output_dir: run
trainer: {{max_steps: 2, global_batch_size: 4, learning_rate: 1e-2, max_train_rows: 8, max_eval_rows: 4,
  use_cpu: {on_cpu}}}
ppo: {{num_generations: 2, response_length: 6, num_sample_generations: 0}}
dpo: {{beta: 0.05}}
eval: {{max_eval_rows: 6, response_length: 8}}
"""


def save_base_model(folder, vocabulary=600):
    backend = ByteLevelBPETokenizer()
    backend.train([str(SAMPLE / "summaries/train.jsonl")], vocabulary, special_tokens=["<eos>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>").save_pretrained(folder)
    tiny.policy(vocab_size=608, pad_token_id=None).save_pretrained(folder)


def run_in(folder, base, extra=""):
    (folder / "tiny.yaml").write_text(RECIPE.format(on_cpu=tiny.ON_CPU, model=base) + extra)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["run", "tiny.yaml"]) == 0
    return folder


def stages(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())["stages"]


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def alter_responses(monkeypatch, alter):
    """Those that are sampled outside training."""
    from trl_tldr.pipeline.context import context

    sample = context.sample_episodes

    def altered(task, *arguments):
        return [
            task.episode(one.example, one.prompt_ids, alter(one.completion_ids)) for one in sample(task, *arguments)
        ]

    monkeypatch.setattr(context, "sample_episodes", altered)

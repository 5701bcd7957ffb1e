"""A tiny model under Qwen's template, whose turns a script writes, for TRL's trainer and ours."""

import json
from collections import Counter

import real_templates
import tiny
import torch
import trl
from datasets import Dataset

from trl_tldr.models.generation.sampler import Response

END, OPENED = "<|im_end|>", "<|im_start|>assistant\n"
GRPO = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 1, "gradient_checkpointing": False, "max_grad_norm": 0.0}
GRPO |= {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 400, "temperature": 0.8}


def tokenizer(name="qwen2_5"):
    made = real_templates.tokenizer(name)
    made.eos_token, made.pad_token = END, "<eos>"
    return made


def policy(template="qwen2_5"):
    sizes = {"vocab_size": len(tokenizer(template)), "max_position_embeddings": 2048, "initializer_range": 0.1}
    return tiny.policy("llama", **sizes, eos_token_id=tokenizer(template).eos_token_id, pad_token_id=0)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One.
        b: Other.
    """
    if a == 13:
        raise ValueError("Unlucky.")
    return a * b


def questions(*texts, **columns):
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in texts]} | columns)


class Script:
    """Each prompt's episodes take these lists of turns, one after another. Lists that start alike would be confused."""

    def __init__(self, episodes, tokenizer):
        self.episodes, self.tokenizer = episodes, tokenizer

    def turns(self, texts):
        started, rows = Counter(), []
        for text in map(self.tokenizer.decode, map(list, texts)):
            _, *said = (part.partition(END)[0] for part in text.split(OPENED))
            if said[0] == "" and len(said) == 1:
                turns = self.episodes[started[text] % len(self.episodes)]
                started[text] += 1
            else:
                turns = next(turns for turns in self.episodes if said[0].endswith(turns[0]))
            rows.append(self.tokenizer.encode(turns[min(len(said), len(turns)) - 1] + END, add_special_tokens=False))
        return rows

    # As our sampler

    def __call__(self, policy):
        return self

    def sample(self, prompts, noise, *_):
        return [Response(tuple(row[: noise.shape[1]]), ()) for row in self.turns(prompts)]

    def weights_changed(self):
        pass

    # As the `generate` that TRL calls

    def generate(self, input_ids, attention_mask, **_):
        rows = self.turns([row[mask.bool()].tolist() for row, mask in zip(input_ids, attention_mask, strict=True)])
        width = max(map(len, rows))
        padded = input_ids.new_tensor([row + [self.tokenizer.pad_token_id] * (width - len(row)) for row in rows])
        return torch.cat([input_ids, padded], 1)


def grpo(package, episodes, settings=None, template="qwen2_5", **arguments):
    own = tokenizer(template)
    config = package.GRPOConfig(**tiny.QUIET | GRPO | (settings or {}))
    arguments = {"train_dataset": questions("What is 3 times 4?"), "processing_class": own} | arguments
    policy(template).save_pretrained("model")
    trainer = package.GRPOTrainer("model", args=config, **arguments)
    if package is trl:
        trainer.model.generate = Script(episodes, own).generate
    else:
        trainer._given_sampler = Script(episodes, own)
    return trainer

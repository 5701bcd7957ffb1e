"""A tiny chat model, whose tokenizer has SmolLM2's template, and dialogues for it."""

import json
import random
from pathlib import Path

import tiny
from tiny_runs import SAMPLE
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{{ 'Now: ' if enable_thinking is false }}{% endif %}"
)
VOCABULARY = 320
WORDS = ["cat", "dog", "rain", "sun", "tea", "road"]


def tokenizer(template=TEMPLATE, eos="<eos>", specials=(START, END)):
    """Its end of turn is not its EOS, unless `eos` says so."""
    backend = ByteLevelBPETokenizer()
    texts = [(SAMPLE / "summaries/validation.jsonl").read_text()]
    backend.train_from_iterator(texts, VOCABULARY, special_tokens=["<eos>", *specials], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token=eos, chat_template=template)


def save_model(folder, model=None, **options):
    tokenizer(**options).save_pretrained(folder)
    (model or tiny.policy("llama", vocab_size=VOCABULARY, pad_token_id=None)).save_pretrained(folder)
    return folder


def said(*texts, first=0):
    return [{"role": ("user", "assistant")[(at + first) % 2], "content": text} for at, text in enumerate(texts)]


def pairs(count=24, seed=0):
    """In TRL's layout. Every other one has three turns."""
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 3)))

    return [
        {"prompt": said(*[text(), text()] * (number % 2), f"{text()} {number + 100 * seed}?")}
        | {"chosen": said(f"{text()}.", first=1), "rejected": said(f"{text()}!", first=1)}
        for number in range(count)
    ]


def as_sharegpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


def as_transcript(messages):
    return "".join(f"\n\n{'Human' if m['role'] == 'user' else 'Assistant'}: {m['content']}" for m in messages)


def whole(row, convert=list):
    return {side: convert(row["prompt"] + row[side]) for side in ("chosen", "rejected")}


def as_alpaca(row):
    texts = [message["content"] for message in row["prompt"]]
    sides = {side: row[side][0]["content"] for side in ("chosen", "rejected")}
    return {"instruction": texts[-1], "input": "", "history": [texts[:2]] if len(texts) > 1 else []} | sides


LAYOUTS = {
    "implicit": whole,
    "ultrafeedback": lambda row: whole(row) | {"prompt": row["prompt"][0]["content"], "messages": whole(row)["chosen"]},
    "sharegpt": lambda row: (
        {"conversations": as_sharegpt(row["prompt"])} | {s: as_sharegpt(row[s])[0] for s in ("chosen", "rejected")}
    ),
    "sharegpt-whole": lambda row: whole(row, as_sharegpt),
    "alpaca": as_alpaca,
    "hh": lambda row: whole(row, as_transcript),
}


def write(folder, **splits):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        Path(folder, f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder

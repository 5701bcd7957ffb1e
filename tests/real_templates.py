"""The chat templates that TRL ships, each on a small tokenizer that has its control tokens."""

import re
from functools import cache
from pathlib import Path

import pytest
import tiny_chat
import trl
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))

_CONTROL = re.compile(
    r"<[|｜][^\s<>'+{}]+?[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?assistant>|\[/?(?:INST|THINK|ARGS|TOOL_\w+)\]"
)
_TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")  # added, but not special


@cache
def _rules():
    return tiny_chat.tokenizer(specials=()).backend_tokenizer.to_str()


def tokenizer(name):
    """Its EOS is a token of its own, so that a turn's end has to be found from the template."""
    if name not in NAMES:
        pytest.skip("this TRL does not ship the template")
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    backend = Tokenizer.from_str(_rules())
    joined = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]  # which some templates make of a role
    backend.add_special_tokens(sorted({"<bos>", *joined, *_CONTROL.findall(template)}))
    backend.add_tokens(sorted(set(_TAG.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*values, **more):
    functions = [{"name": "lookup", "arguments": {"city": value}} for value in values]
    return assistant("", tool_calls=[{"type": "function", "id": "abcdefghi", "function": f} for f in functions], **more)


def result(text):
    return {"role": "tool", "name": "lookup", "tool_call_id": "abcdefghi", "content": text}

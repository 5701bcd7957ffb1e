"""The reference completions that a reward model is centred on."""

from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.text import joined


def reference_sequences(dataset: Any, tokenizer: Any) -> Sequences:
    """Read rows of `prompt_ids` and `completion_ids`, or of `prompt` and `completion` as text or as messages."""
    if len(dataset) == 0:
        raise UserError("`reference_dataset` has no rows.")
    columns = set(dataset[0])
    if {"prompt_ids", "completion_ids"} <= columns:
        return Sequences.of(dataset["prompt_ids"], dataset["completion_ids"])
    if not {"prompt", "completion"} <= columns:
        raise UserError(
            f"`reference_dataset` has the columns {', '.join(sorted(columns))}, but needs `prompt` and `completion`, "
            "or `prompt_ids` and `completion_ids`."
        )
    return Sequences.cut(
        [_tokenize(joined(row["prompt"], row["completion"]), tokenizer) for row in dataset], [1] * len(dataset)
    )


def reference_texts(dataset: Any, references: Sequences, tokenizer: Any, as_chats: bool) -> list[Any]:
    """The same references for a reward model that has another tokenizer."""
    if as_chats and isinstance(dataset[0].get("prompt"), list):
        return [joined(row["prompt"], row["completion"]) for row in dataset]
    rows = zip(references.prompts, references.completions, strict=True)
    return [tokenizer.decode([*prompt, *completion], skip_special_tokens=True) for prompt, completion in rows]


def _tokenize(whole: Any, tokenizer: Any) -> tuple[int, ...]:
    if not isinstance(whole, str):
        return tuple(tokenizer.apply_chat_template(whole, return_dict=True)["input_ids"])
    return tuple(tokenizer(whole.removesuffix(tokenizer.eos_token) + tokenizer.eos_token)["input_ids"])

"""The reference completions that a reward model is centred on."""

from operator import itemgetter
from typing import Any

from trl_tldr.data.chat.layouts import read_dialogue
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rollouts.episode import episodes_from_data
from trl_tldr.rollouts.task import Task, stop_tokens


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
    template = ChatEncoder(tokenizer) if not isinstance(dataset[0]["prompt"], str) else None
    return Sequences.cut([_tokenize(row, tokenizer, template) for row in dataset], [1] * len(dataset))


def reference_inputs(dataset: Any, tokenizer: Any) -> RewardInputs:
    """The same references, for a reward model that may have another tokenizer or template."""
    sequences, rows = reference_sequences(dataset, tokenizer), list(dataset)
    if "completion" in rows[0]:
        return RewardInputs(episodes_from_data(rows, sequences, [_response(row) for row in rows]), tokenizer)
    task = Task(tokenizer, itemgetter("prompt_ids"), stop_tokens(tokenizer, None), max_new_tokens=0)
    return RewardInputs(list(map(task.episode, rows, sequences.prompts, sequences.completions)), tokenizer)


def _response(row: Any) -> str:
    dialogue = None if isinstance(row["completion"], str) else read_dialogue(row, [row["completion"]])
    return dialogue.responses[0] if dialogue else row["completion"]


def _tokenize(row: Any, tokenizer: Any, template: ChatEncoder | None) -> tuple[int, ...]:
    if template is not None and (dialogue := read_dialogue(row, [row["completion"]])) is not None:
        shared, [reply] = template.split(dialogue.prompt, dialogue.responses)
        return (*shared, *reply)
    text = (row["prompt"] + row["completion"]).removesuffix(tokenizer.eos_token)
    return tuple(tokenizer(text + tokenizer.eos_token)["input_ids"])

"""From rows with a reference completion to token ids, for centring a reward model and for the evaluation."""

from typing import TYPE_CHECKING, Any, NamedTuple

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import CHAT, read_dialogue
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.tokens import Tokens
from trl_tldr.errors import UserError
from trl_tldr.records import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class References(NamedTuple):
    """A prompt's ids and its completion's, joined, are what a model trains on."""

    prompt_ids: list[Tokens]
    completion_ids: list[Tokens]
    texts: list[str] | None  # of the completions, unless the rows hold only ids


def encode_references(dataset: Any, tokenizer: "PreTrainedTokenizerBase", sampled_from: bool = False) -> References:
    """Read rows of `prompt_ids` and `completion_ids`, or of `prompt` and `completion` as text or as messages.

    Args:
        sampled_from: The rows are the loaders', with their prompts opened for a policy to answer. A template may open
            that turn otherwise than a finished one, so a conversation's ids are made anew.
    """
    if len(dataset) == 0:
        raise UserError("`reference_dataset` has no rows.")
    columns = set(dataset[0])
    has_ids = {"prompt_ids", "completion_ids"} <= columns
    if not has_ids and not {"prompt", "completion"} <= columns:
        raise UserError(
            f"`reference_dataset` has the columns {', '.join(sorted(columns))}, but needs `prompt` and `completion`, "
            "or `prompt_ids` and `completion_ids`."
        )

    encoder = PromptEncoder(tokenizer, as_trl=True)
    prompts, completions, texts = [], [], []
    for row in dataset:
        if sampled_from and row.get(CHAT):
            prompt, [completion] = encoder.template.split(Chat.unpack(row[CHAT]), [row["completion"]])
        elif has_ids:
            prompt, completion = row["prompt_ids"], row["completion_ids"]
        else:
            ids = _encode_whole(row, encoder)
            prompt, completion = ids[:1], ids[1:]  # a score is read at the end, so any cut will do
        prompts.append(tuple(prompt))
        completions.append(tuple(completion))
        if "completion" in columns:
            texts.append(_completion_text(row))
    return References(prompts, completions, texts or None)


def _encode_whole(row: Row, encoder: PromptEncoder) -> list[int]:
    """In one piece and closed, as TRL's `RewardTrainer` tokenises a row."""
    dialogue = None if isinstance(row["prompt"], str) else read_dialogue(row, [row["completion"]])
    if dialogue is not None:
        prompt, [completion] = encoder.template.split(dialogue.prompt, dialogue.responses)
        return prompt + completion
    eos = encoder.tokenizer.eos_token
    return encoder.encode((row["prompt"] + row["completion"]).removesuffix(eos) + eos)


def _completion_text(row: Row) -> str:
    dialogue = None if isinstance(row["completion"], str) else read_dialogue(row, [row["completion"]])
    return dialogue.responses[0] if dialogue else row["completion"]

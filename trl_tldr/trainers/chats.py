"""Conversations that the offline trainers are given directly, made fit for TRL's own preparation."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from datasets import Dataset

from trl_tldr.data.chat.conversation import Chat, Messages, messages_in
from trl_tldr.data.chat.layouts import CHAT, WHOLE_COLUMNS, Dialogue, read_dialogue
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.report import format_counts
from trl_tldr.errors import UserError
from trl_tldr.records import Row
from trl_tldr.trainers.streams import counted

logger = logging.getLogger(__name__)

PAIR, COMPLETION = ("chosen", "rejected"), ("completion",)
_ENDINGS = ("add_generation_prompt", "continue_final_message")
_TEMPLATE_ARGUMENTS = (*_ENDINGS, "tools", "chat_template", "tokenize", "return_dict", "return_assistant_tokens_mask")


def is_conversational(row: Row) -> bool:
    cells = map(row.get, ("prompt", *PAIR, *COMPLETION, *WHOLE_COLUMNS))
    return bool(row.get(CHAT)) or any(messages_in(cell) for cell in cells if not isinstance(cell, str))


def as_trl_reads(dataset: Any, roles: Sequence[str]) -> Any:
    """UltraFeedback's, ShareGPT's and Alpaca's rows go into TRL's layout. The others stay as they are."""
    first: Row = next(iter(dataset), {})
    is_alpaca = "instruction" in first and first.keys().isdisjoint(("prompt", "text"))
    if any(name.endswith("_ids") for name in first) or not (is_conversational(first) or is_alpaca):
        return dataset
    if _is_trls(first, roles):
        return dataset
    replaced = [name for name in ("prompt", *PAIR, *COMPLETION, *WHOLE_COLUMNS) if name in first]
    replaced = [name for name in replaced if name not in ("prompt", *roles)] if roles == PAIR else replaced
    return _without_unfit(dataset, roles).map(partial(_in_trls_layout, roles), remove_columns=replaced)


def keeping_text(processing_class: Any) -> Any:
    """A copy for TRL to tokenise with, in which a control token that a message spells out stays text.

    It decides row by row, so it serves a stream too, and every other row gets exactly TRL's ids.
    """
    if getattr(processing_class, "chat_template", None) is None:
        return processing_class
    guarded = copy.copy(processing_class)
    guarded.apply_chat_template = partial(_apply_template, processing_class, _encoder_of(processing_class))
    return guarded


def _encoder_of(processing_class: Any, template: str | None = None) -> ChatEncoder:
    tokenizer = copy.copy(getattr(processing_class, "tokenizer", processing_class))
    tokenizer.chat_template = template or processing_class.chat_template
    return ChatEncoder(tokenizer)


def _apply_template(processing_class: Any, encoder: ChatEncoder, conversation: Messages, **options: Any) -> Any:
    variables = {name: value for name, value in options.items() if name not in _TEMPLATE_ARGUMENTS}
    given = repr([conversation, options.get("tools"), variables])
    if not (options.get("tokenize", True) and encoder.spells_control_token(given)):
        return processing_class.apply_chat_template(conversation, **options)
    encoder = _encoder_of(processing_class, options.get("chat_template"))  # TRL may have a template of its own
    chat = Chat(messages_in(conversation) or [], options.get("tools"), variables)
    ids = encoder.ids(chat, **{name: options[name] for name in _ENDINGS if name in options})
    encoded = {"input_ids": ids}
    if options.get("return_assistant_tokens_mask"):
        encoded["assistant_masks"] = encoder.assistant_mask(chat, ids)
    is_processor = hasattr(processing_class, "tokenizer")  # which gives a batch of one
    return {name: [values] for name, values in encoded.items()} if is_processor else encoded


def _is_trls(row: Row, roles: Sequence[str]) -> bool:
    if "system" in row:
        return False
    if roles == COMPLETION and not {"prompt", "completion"} <= row.keys():
        return "prompt" not in row and _are_trls_messages(row.get("messages"))
    has_prompt_elsewhere = "prompt" not in row and any(row.get(name) for name in ("conversations", "instruction"))
    return not has_prompt_elsewhere and all(_are_trls_messages(row[name]) for name in ("prompt", *roles) if name in row)


def _are_trls_messages(cell: Any) -> bool:
    return isinstance(cell, list) and all("role" in message for message in cell)


def _dialogue(row: Row, roles: Sequence[str]) -> Dialogue:
    answers = [row.get("completion", row.get("output", row.get("response")))] if roles == COMPLETION else []
    if (dialogue := read_dialogue(row, answers or [row.get(role) for role in roles])) is None:
        raise UserError(f"The first row is a conversation, but this one is not: {row!r:.200}")
    is_blank = roles == COMPLETION and not all(dialogue.responses)
    return dialogue._replace(drop_reason=dialogue.drop_reason or ("empty completion" if is_blank else None))


def _without_unfit(dataset: Any, roles: Sequence[str]) -> Any:
    if not isinstance(dataset, Dataset):
        return counted(dataset, "these are dropped", lambda row: _dialogue(row, roles).drop_reason, drops=True)
    reasons = [_dialogue(row, roles).drop_reason for row in dataset]
    if all(reasons):
        raise UserError(f"No row is left. They are dropped for {format_counts(Counter(filter(None, reasons)))}.")
    if not any(reasons):
        return dataset
    logger.warning("Of %d rows, these are dropped: %s.", len(dataset), format_counts(Counter(filter(None, reasons))))
    return dataset.select([row for row, reason in enumerate(reasons) if reason is None])


def _in_trls_layout(roles: Sequence[str], row: Row) -> dict[str, Messages]:
    prompt, responses, _ = _dialogue(row, roles)
    if roles == COMPLETION and "completion" not in row and "instruction" not in row:
        return {"messages": prompt.answered(responses[0]).messages}
    replies = [r.messages if isinstance(r, Chat) else [{"role": "assistant", "content": r}] for r in responses]
    return {"prompt": prompt.messages} | dict(zip(roles, replies, strict=True))

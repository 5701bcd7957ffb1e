"""Conversations that the offline trainers are given directly, made fit for TRL's own preparation."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from datasets import Dataset

from trl_tldr.data.chat.conversation import Chat, Messages, messages_in
from trl_tldr.data.chat.layouts import CHAT, WHOLE_COLUMNS, Dialogue, Row, read_dialogue
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.report import format_counts
from trl_tldr.errors import UserError

logger = logging.getLogger(__name__)

PAIR, COMPLETION = ("chosen", "rejected"), ("completion",)


def is_conversational(row: Row) -> bool:
    cells = map(row.get, ("prompt", *PAIR, *COMPLETION, *WHOLE_COLUMNS))
    return bool(row.get(CHAT)) or any(messages_in(cell) for cell in cells if not isinstance(cell, str))


def as_trl_reads(dataset: Any, tokenizer: Any, roles: Sequence[str]) -> Any:
    """UltraFeedback's, ShareGPT's and Alpaca's rows go into TRL's layout. The others stay as they are.

    If a message spells out a control token, which TRL would read as one, the rows get their token ids here.
    """
    first: Row = next(iter(dataset), {})
    is_alpaca = "instruction" in first and first.keys().isdisjoint(("prompt", "text"))
    if any(name.endswith("_ids") for name in first) or not (is_conversational(first) or is_alpaca):
        return dataset
    if not _is_trls(first, roles):
        dataset = _without_unfit(dataset, roles)
        replaced = [name for name in ("prompt", *PAIR, *COMPLETION, *WHOLE_COLUMNS) if name in first]
        replaced = [name for name in replaced if name not in ("prompt", *roles)] if roles == PAIR else replaced
        dataset = dataset.map(partial(_in_trls_layout, roles), remove_columns=replaced)
    if not isinstance(dataset, Dataset) or getattr(tokenizer, "chat_template", None) is None:
        return dataset
    template = ChatEncoder(getattr(tokenizer, "tokenizer", tokenizer))
    if not any(template.spells_control_token(repr(row)) for row in dataset):
        return dataset
    return _without_unfit(dataset, roles).map(partial(_with_ids, template, roles))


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
        return dataset
    reasons = [_dialogue(row, roles).drop_reason for row in dataset]
    if all(reasons):
        raise UserError(f"No row is left. They are dropped for {format_counts(Counter(filter(None, reasons)))}.")
    if not any(reasons):
        return dataset
    logger.warning("Of %d rows, these are dropped: %s.", len(dataset), format_counts(Counter(filter(None, reasons))))
    return dataset.select([row for row, reason in enumerate(reasons) if reason is None])


def _in_trls_layout(roles: Sequence[str], row: Row) -> dict[str, Messages]:
    prompt, responses, reason = _dialogue(row, roles)
    if reason is not None:
        raise UserError(f"A streamed row cannot be trained on ({reason}). Filter it out: {row!r:.200}")
    if roles == COMPLETION and "completion" not in row and "instruction" not in row:
        return {"messages": prompt.answered(responses[0]).messages}
    replies = [r.messages if isinstance(r, Chat) else [{"role": "assistant", "content": r}] for r in responses]
    return {"prompt": prompt.messages} | dict(zip(roles, replies, strict=True))


def _with_ids(template: ChatEncoder, roles: Sequence[str], row: Row) -> dict[str, list[int]]:
    prompt, responses, _ = _dialogue(row, roles)
    shared, replies = template.split(prompt, responses)
    return {"prompt_ids": shared} | {f"{role}_ids": ids for role, ids in zip(roles, replies, strict=True)}

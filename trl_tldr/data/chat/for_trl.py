"""Conversations that the offline trainers are given directly, made fit for TRL's own preparation."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_tldr.data.chat.conversation import Chat, Messages, messages_in
from trl_tldr.data.chat.layouts import CHAT, WHOLE_COLUMNS, Dialogue, read_dialogue
from trl_tldr.data.chat.spellings import AS_GIVEN, has_more_than_text
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.report import EARLIER_TEXT_ERASED, format_counts
from trl_tldr.data.streams import counted
from trl_tldr.data.tokens import adds_bos
from trl_tldr.errors import UserError
from trl_tldr.records import Row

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


def keeping_text(processing_class: Any, imitates: bool = False) -> Any:
    """A copy for TRL to tokenise with, which gives a conversation the ids of `ChatEncoder`, and a text one BOS.

    It decides row by row, so it serves a stream too, and every other row gets exactly TRL's ids.
    """
    has_template = getattr(processing_class, "chat_template", None) is not None
    doubles_bos = isinstance(processing_class, PreTrainedTokenizerBase) and adds_bos(processing_class)
    if not (has_template or doubles_bos):
        return processing_class
    guarded = copy.copy(processing_class)
    if has_template:
        guarded.apply_chat_template = _TemplateGuard(processing_class, imitates)
    if doubles_bos:  # Python looks for `__call__` in the class alone
        guarded.__class__ = type(type(guarded).__name__, (_OneBos, type(guarded)), {})
    return guarded


class _OneBos:
    def __call__(self: Any, text: Any = None, *others: Any, **options: Any) -> Any:
        if isinstance(text, str) and text.startswith(self.bos_token):
            options["add_special_tokens"] = False
        return super().__call__(text, *others, **options)  # type: ignore[misc]


class _TemplateGuard:
    """Stands in for `apply_chat_template`."""

    def __init__(self, processing_class: Any, imitates: bool) -> None:
        self._processing_class, self._imitates, self._has_warned = processing_class, imitates, False
        self._encoders: dict[str | None, ChatEncoder] = {}

    def __call__(self, conversation: Messages, **options: Any) -> Any:
        variables = {name: value for name, value in options.items() if name not in _TEMPLATE_ARGUMENTS}
        as_trl = partial(self._processing_class.apply_chat_template, conversation, **options)
        encoder = self._encoder(options.get("chat_template"))  # TRL may have a template of its own
        is_spelled = encoder.spells_control_token(repr([conversation, options.get("tools"), variables]))
        is_spelled = is_spelled or encoder.spells_tag(conversation)
        if not (options.get("tokenize", True) and (is_spelled or _may_lose_content(conversation))):
            return as_trl()
        chat = Chat(messages_in(conversation) or [], options.get("tools"), variables)
        endings = {name: options[name] for name in _ENDINGS if name in options}
        spelling = encoder.spelling([chat], len(chat.messages) - chat.is_begun, **endings)
        if self._imitates and not self._has_warned and encoder.erased(chat, spelling, **endings):
            self._has_warned = True
            logger.warning("Rows such as %.80r have %s.", str(chat), EARLIER_TEXT_ERASED)
        if spelling == AS_GIVEN and not is_spelled:
            return as_trl()
        encoded = {"input_ids": encoder.ids(chat, spelling, **endings)}
        if options.get("return_assistant_tokens_mask"):
            encoded["assistant_masks"] = encoder.assistant_mask(chat, encoded["input_ids"], spelling)
        is_processor = hasattr(self._processing_class, "tokenizer")  # which gives a batch of one
        return {name: [values] for name, values in encoded.items()} if is_processor else encoded

    def _encoder(self, template: str | None) -> ChatEncoder:
        if template not in self._encoders:
            tokenizer = copy.copy(getattr(self._processing_class, "tokenizer", self._processing_class))
            tokenizer.chat_template = template or self._processing_class.chat_template
            self._encoders[template] = ChatEncoder(tokenizer, self._imitates)
        return self._encoders[template]


def _may_lose_content(conversation: Messages) -> bool:
    """A processor's messages, which have lists of parts, are left to it."""
    is_text = all(isinstance(message.get("content"), str | None) for message in conversation)
    return is_text and has_more_than_text(conversation)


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

"""Fitting prompts to `max_query_length`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.config import DataConfig
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.templates import Draft

# A longer text can have fewer tokens, as when a word's last letter merges its pieces. So the search goes on past
# the first cut that is too long, until the excess passes _SLACK tokens or it has tried _LOOKAHEAD more cuts.
_SLACK = 4
_LOOKAHEAD = 64
# Text with more characters than this for each allowed token is unlikely to fit, so it is not tokenised whole.
_CHARACTERS_PER_TOKEN = 8


class Prompt(NamedTuple):
    text: str
    ids: Sequence[int]
    shortened: bool
    lost_turns: bool = False


def limit_of(draft: Draft, config: DataConfig, encoder: PromptEncoder) -> int:
    """A tokenizer that knows no limit states a huge one. A run then goes by its model's positions."""
    return config.query_limit(draft) or int(encoder.tokenizer.model_max_length)


def fit_texts(drafts: Sequence[Draft], config: DataConfig, encoder: PromptEncoder) -> list[Prompt | None]:
    """As `fit_prompt`, for drafts of plain text, of which the short ones are tokenised in one batch."""
    limits = {draft: limit_of(draft, config, encoder) for draft in drafts}
    short = {draft: draft.render() for draft in drafts if len(draft.text) <= _CHARACTERS_PER_TOKEN * limits[draft]}
    encoded = zip(short.items(), encoder.encode_texts(list(short.values())), strict=True)
    uncut = {draft: Prompt(text, ids, False) for (draft, text), ids in encoded if len(ids) <= limits[draft]}
    return [uncut.get(draft) or _cut_text(draft, config, encoder) for draft in drafts]


def fit_prompt(draft: Draft, config: DataConfig, encoder: PromptEncoder) -> Prompt | None:
    """Tokenise a draft, and shorten it if it is over the limit and may be cut. `None` marks one that cannot fit.

    A conversation's oldest turns go first, but never the system prompt. Only then is the user's last message cut.
    """
    if draft.chat is None:
        return _cut_text(draft, config, encoder)
    chat, limit = Chat.unpack(draft.chat), limit_of(draft, config, encoder)
    if len(draft.text) <= _CHARACTERS_PER_TOKEN * limit and len(ids := encoder.encode(chat)) <= limit:
        return Prompt(chat, ids, False)
    earlier = range(len(chat.turns_of("user")) - 1 if _is_cut(draft, config) else 0)
    lost = bisect_left(earlier, True, key=lambda number: len(encoder.encode(chat.from_turn(number))) <= limit)
    prompt = _cut_text(replace(draft, chat=chat.from_turn(lost).packed()), config, encoder)
    if prompt is None or lost == 0:
        return prompt
    return prompt._replace(shortened=True, lost_turns=True)


def _is_cut(draft: Draft, config: DataConfig) -> bool:
    return draft.may_cut and config.truncation != "drop"


def _cut_text(draft: Draft, config: DataConfig, encoder: PromptEncoder) -> Prompt | None:
    limit, size = limit_of(draft, config, encoder), len(draft.text)

    @cache
    def ids_up_to(end: int) -> list[int]:
        return encoder.encode(draft.render(end))

    def excess(end: int) -> int:
        return len(ids_up_to(end)) - limit

    # No cut past the horizon can fit, so the cost depends on the limit and not on the size of the text.
    horizon = min(size, _CHARACTERS_PER_TOKEN * limit)
    while horizon < size and excess(horizon) <= _SLACK:
        horizon = min(size, 2 * horizon)
    if horizon == size and excess(size) <= 0:
        return Prompt(draft.render(), ids_up_to(size), False)
    if not _is_cut(draft, config) or excess(0) > _SLACK:
        return None
    if config.truncation == "token":
        end = _last_fitting([0, *encoder.text.token_ends(draft.text[:horizon])], excess)
    else:
        end = _paragraph_cut(draft.text[:horizon], excess)
    return None if end is None else Prompt(draft.render(end), ids_up_to(end), True)


def _paragraph_cut(text: str, excess: Callable[[int], int]) -> int | None:
    """Where the paper's loop stops: at the last newline that fits, or else at the first line's last character."""
    newlines = [match.start() for match in re.finditer("\n", text)]
    end = _last_fitting(newlines, excess)
    return _last_fitting(range(newlines[0] if newlines else len(text)), excess) if end is None else end


def _last_fitting(cuts: Sequence[int], excess: Callable[[int], int]) -> int | None:
    first_over = bisect_right(cuts, 0, key=excess)
    best = cuts[first_over - 1] if first_over else None
    for cut in cuts[first_over : first_over + _LOOKAHEAD]:
        if excess(cut) > _SLACK:
            break
        if excess(cut) <= 0:
            best = cut
    return best

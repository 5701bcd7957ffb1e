"""The token ids of plain text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from trl_tldr.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Item = TypeVar("Item")
Tokens = tuple[int, ...]

# How much of a prompt's end is enough to fix the tokens of what follows it.
_CONTEXT_CHARACTERS = 32


def common_prefix(first: Sequence[Item], *others: Sequence[Item]) -> Sequence[Item]:
    columns = enumerate(zip(first, *others, strict=False))
    differences = (at for at, column in columns if column.count(column[0]) < len(column))
    return first[: next(differences, min(map(len, others)))]


def adds_bos(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return tokenizer(["a"])["input_ids"][0][0] == tokenizer.bos_token_id


class TextEncoder:
    """Tokenises users' text as text: a string such as `<|endoftext|>` never becomes the special id."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", keeps_special_tokens: bool = False) -> None:
        self._tokenizer, self._splits_special_tokens = tokenizer, not keeps_special_tokens
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_strings = sorted({*tokenizer.all_special_tokens, *added})
        self._special_initials = {string[0] for string in self._special_strings if string}
        wrapped = tokenizer(["a"])["input_ids"][0]
        self._bos_ids: list[int] = wrapped[: wrapped.index(self._plain(["a"])[0][0])]

    def find_special(self, text: str) -> str | None:
        if not any(initial in text for initial in self._special_initials):
            return None
        return next((string for string in self._special_strings if string in text), None)

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids with what the tokenizer puts before a text (BOS), without what it puts after (EOS)."""
        return [self._bos_ids + ids for ids in self._plain(texts)]

    def continuations(self, prompts: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
        """The ids that each text has after its prompt.

        On its own, a text would gain a word-start mark from a SentencePiece-style tokenizer.
        """
        found = self._after([prompt[-_CONTEXT_CHARACTERS:] for prompt in prompts], texts)
        # Where a token would span the joint, the prompt keeps its ids and the text starts afresh.
        return [
            ids or self._after(["\n"], [text])[0] or self._plain([text])[0]
            for ids, text in zip(found, texts, strict=True)
        ]

    def token_ends(self, text: str) -> list[int]:
        """The character offsets at which the tokens of `text` end."""
        if not self._tokenizer.is_fast:
            raise UserError("`truncation: token` needs a tokenizer that gives offsets. Use `paragraph` or `drop`.")
        return sorted({end for _, end in self._call([text], return_offsets_mapping=True)["offset_mapping"][0]})

    def _after(self, contexts: Sequence[str], texts: Sequence[str]) -> list[list[int] | None]:
        distinct = list(dict.fromkeys(contexts))
        alone = dict(zip(distinct, self._plain(distinct), strict=True))
        joined = self._plain([context + text for context, text in zip(contexts, texts, strict=True)])
        pairs = zip((alone[context] for context in contexts), joined, strict=True)
        return [ids[len(start) :] if ids[: len(start)] == start else None for start, ids in pairs]

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        return self._call(texts)["input_ids"] if texts else []

    def _call(self, texts: Sequence[str], **options: bool) -> Any:
        return self._tokenizer(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=self._splits_special_tokens,
            return_attention_mask=False,
            verbose=False,
            **options,
        )

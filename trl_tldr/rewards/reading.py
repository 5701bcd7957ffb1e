"""The token ids that a reward model is given: those that it would have had in training, whoever asks."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from trl_tldr.data.chat.conversation import Chat, answered
from trl_tldr.data.chat.spellings import AS_GIVEN, Spelling
from trl_tldr.data.chat.template import ChatEncoder, ErasedContentError, RefusedChatError
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.tokens import common_prefix
from trl_tldr.errors import UserError
from trl_tldr.models.classifier import JUDGE_FORMAT
from trl_tldr.models.inspection import first_position, positions_of, reads_last_token, unwrap_model
from trl_tldr.models.scoring import READS_CHATS, follow_transformers_scoring
from trl_tldr.models.sequences import Sequences, Tokens

logger = logging.getLogger(__name__)

Split = tuple[list[int], list[int]]  # the ids that responses to one prompt share, and the rest


class Reader:
    """A model that records no format is taken to have trained in its tokenizer's chat template, if there is one.

    Args:
        is_classifier: It reads plain text as it is. A reward model had that in its template, or with an EOS after it.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, is_classifier: bool = False) -> None:
        if hasattr(getattr(unwrap_model(model), "config", None), JUDGE_FORMAT):
            raise UserError("A trained judge compares two responses, so it is no reward model. Use trained:FOLDER.")
        self.tokenizer, self._is_classifier, self._has_reported = tokenizer, is_classifier, False
        self.trained_on_chats: bool | None = getattr(getattr(unwrap_model(model), "config", None), READS_CHATS, None)
        has_template = tokenizer.chat_template is not None and self.trained_on_chats is not False
        self.template = ChatEncoder(tokenizer) if has_template else None
        self._prompts = PromptEncoder(tokenizer)
        self.limit = int(min(tokenizer.model_max_length, positions_of(model) - first_position(model)))
        reads_eos = tokenizer.eos_token and reads_last_token(model)
        self._closing = [tokenizer.eos_token_id] if reads_eos and not is_classifier else []
        self._opening = len(common_prefix(self._plain("a"), self._plain("")[:1]))  # such as BOS or [CLS]
        if reads_eos:
            follow_transformers_scoring(model, tokenizer.eos_token_id)

    def encode(self, prompts: Sequence[str], responses: Sequence[str]) -> tuple[Sequences, list[bool]]:
        """The rows, and whether each was too long. It then loses its oldest turns or its start, and never its end.

        After a prompt of plain text, a response brings its own leading space.
        """
        rows = [self._within_limit(*pair) for pair in zip(prompts, responses, strict=True)]
        return Sequences.cut([ids for ids, *_ in rows], [shared for _, shared, _ in rows]), [cut for *_, cut in rows]

    def encode_alone(self, responses: Sequence[str]) -> tuple[Sequences, list[bool]]:
        """As `encode`, for responses as plain text without their prompts."""
        rows = [tuple(self._plain(response.strip()) or [self.tokenizer.eos_token_id]) for response in responses]
        cut = [len(ids) > self.limit for ids in rows]
        rows = [self._without_start(ids) if is_cut else ids for ids, is_cut in zip(rows, cut, strict=True)]
        return Sequences.cut(rows, [len(ids) - 1 for ids in rows]), cut  # passes are planned by the first parts

    def report(self, cut: Sequence[bool], subject: str) -> None:
        """Say, the first time, that texts were too long."""
        if any(cut) and not self._has_reported:
            self._has_reported = True
            logger.warning(
                "%s reads %d tokens at most, so longer texts lose their start: so far, %d of %d texts.",
                subject,
                self.limit,
                sum(cut),
                len(cut),
            )

    def spaced(self, prompt: str, response: str) -> str:
        """A response from a file, which may have lost its leading space, as `encode` takes it."""
        is_turn = isinstance(prompt, Chat) or (self.template and not self._is_classifier)
        return response if is_turn else answered(prompt, response)[len(prompt) :]

    def _within_limit(self, prompt: str, response: str) -> tuple[Tokens, int, bool]:
        shared, rest = self._split(prompt, response)
        is_cut = len(shared) + len(rest) > self.limit
        if is_cut and isinstance(prompt, Chat):
            for lost in range(1, len(prompt.turns_of("user"))):
                shared, rest = self._split(prompt.from_turn(lost), response)
                if len(shared) + len(rest) <= self.limit:
                    break
        if len(ids := (*shared, *rest)) <= self.limit:
            return ids, len(shared), is_cut
        return self._without_start(ids), 1, True

    def _without_start(self, ids: Tokens) -> Tokens:
        return ids[: self._opening] + ids[self._opening - self.limit :]

    def _split(self, prompt: str, response: str) -> Split:
        if self.template is not None and (isinstance(prompt, Chat) or not self._is_classifier):
            try:
                shared, [rest] = self.template.split(Chat.of(prompt), [response], self._spelling(prompt, response))
            except RefusedChatError:
                if not isinstance(response, Chat):
                    raise
                return self._split(prompt, str(response))  # it has no place for tools, so it reads their transcript
            return shared, rest
        if self._prompts.is_rendered(prompt):
            [rest] = self._prompts.text.continuations([prompt], [response])
            return self._prompts.encode(prompt), rest + self._closing
        ids = self._plain(answered(prompt, response) if isinstance(prompt, Chat) else prompt + response) + self._closing
        length = len(common_prefix(self._plain(prompt), ids[:-1]))
        return ids[:length], ids[length:]

    def _spelling(self, prompt: str, response: str) -> Spelling:
        """That of training. A model from elsewhere has read what its template leaves of a conversation."""
        if self.template is not None and self.trained_on_chats:
            with suppress(ErasedContentError):
                return self.template.spelling_of(Chat.of(prompt), [response])
        return AS_GIVEN

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(str(text), split_special_tokens=True, verbose=False)

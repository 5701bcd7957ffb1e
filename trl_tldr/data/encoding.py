"""From examples to rows of text and token ids, with every cut and drop counted."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from trl_tldr.data.chat.conversation import REASONING_KEYS, Chat
from trl_tldr.data.chat.layouts import CHAT, REPLY
from trl_tldr.data.chat.spellings import Spelling, has_more_than_text
from trl_tldr.data.chat.template import ChatEncoder, ErasedContentError, RefusedChatError
from trl_tldr.data.config import DataConfig
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.report import EARLIER_TEXT_ERASED, DataReport
from trl_tldr.data.schemas import Example
from trl_tldr.data.templates import Draft
from trl_tldr.data.truncation import Prompt, fit_prompt, fit_texts
from trl_tldr.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# More than the posts in the paper's comparisons. Without a bound, the growing heap slows the tokenizer down.
REMEMBERED_PROMPTS = 20_000


def prompt_encoder(config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> PromptEncoder:
    encoder = PromptEncoder(tokenizer)
    if special := encoder.text.find_special(config.template or ""):
        raise UserError(
            f"`template` holds the special token {special}, but prompts are tokenised as plain text. Remove it; "
            "for a chat format, set `chat: true`."
        )
    return encoder


class RowEncoder:
    """Encodes the examples of one split, batch by batch, and counts them in `report`.

    Args:
        roles: The names of an example's completions.
        limit_name: The field of `config` that limits their length.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: "PreTrainedTokenizerBase",
        roles: Sequence[str],
        limit_name: str | None,
        report: DataReport,
    ) -> None:
        if config.append_eos and tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token. Use one that has, or set `append_eos: false`.")
        self._config, self._roles, self._limit_name, self._report = config, roles, limit_name, report
        self._tokenizer, self._encoder = tokenizer, prompt_encoder(config, tokenizer)
        self._is_imitated = limit_name == "max_completion_length"  # the rows are for SFT
        self._eos_ids = [tokenizer.eos_token_id] if config.append_eos else []
        self._prompts: dict[Draft, Prompt | None] = {}

    def encode(self, examples: list[Example]) -> list[dict[str, Any]]:
        self._report.read += len(examples)
        self._attach_prompts([example for example in examples if not example.drop_reason])
        entries = []
        for example in examples:
            if not example.drop_reason and (prompt := self._prompts[example.draft]):
                entries.append((example, prompt, {"prompt": prompt.text, "prompt_ids": prompt.ids, **example.labels}))

        plain = [(row, example) for example, _, row in entries if example.draft.chat is None and example.completions]
        self._add_texts(plain)
        for example, prompt, row in entries:
            if isinstance(prompt.text, Chat):
                self._add_replies(row, example, prompt.text)

        kept = [row for example, prompt, row in entries if self._admit(example, prompt, row)]
        _tally(self._report.dropped, (example.drop_reason for example in examples if example.drop_reason))
        return kept

    def _attach_prompts(self, examples: list[Example]) -> None:
        if len(self._prompts) > REMEMBERED_PROMPTS:
            self._prompts.clear()
        new = list(dict.fromkeys(e.draft for e in examples if e.draft not in self._prompts and e.draft.chat is None))
        for draft, prompt in zip(new, fit_texts(new, self._config, self._encoder), strict=True):
            self._remember(draft, prompt)
        for example in examples:
            try:
                if example.draft not in self._prompts:
                    self._remember(example.draft, fit_prompt(example.draft, self._config, self._encoder))
                if self._prompts[example.draft] is None:
                    is_models = self._config.query_limit(example.draft) is None
                    example.drop_reason = "prompt over " + ("the model's limit" if is_models else "max_query_length")
            except RefusedChatError as refusal:
                example.drop_reason = str(refusal)

    def _remember(self, draft: Draft, prompt: Prompt | None) -> None:
        self._prompts[draft] = prompt and prompt._replace(ids=array("i", prompt.ids))  # a ninth of a list's size

    def _add_texts(self, rows: list[tuple[dict[str, Any], Example]]) -> None:
        for index, role in enumerate(self._roles):
            texts = [self._spaced(row["prompt"], example.completions[index]) for row, example in rows]
            encoded = self._encoder.text.continuations([row["prompt"] for row, _ in rows], texts)
            for (row, _), text, ids in zip(rows, texts, encoded, strict=True):
                row |= {role: text, f"{role}_ids": ids + self._eos_ids}

    def _add_replies(self, row: dict[str, Any], example: Example, chat: Chat) -> None:
        row[CHAT] = chat.packed()
        if not example.completions:
            return
        template = self._template
        try:
            spelling = template.spelling_of(chat, example.completions)
            row["prompt_ids"], replies = template.split(chat, example.completions, spelling)
        except ErasedContentError:
            if self._limit_name is None:  # nothing trains on the reference beside a prompt
                return
            raise
        except RefusedChatError as refusal:
            example.drop_reason = str(refusal)
            return
        if len(replies) == 1:
            replies[0] += self._missing_end(chat.answered(example.completions[0]), replies[0])
        if self._is_imitated:
            self._add_whole_reply(row, example, chat, spelling)
        for role, text, ids in zip(self._roles, example.completions, replies, strict=True):
            row |= {role: self._as_written(text, ids), f"{role}_ids": ids}

    @cached_property
    def _template(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, imitates=self._is_imitated)

    def _missing_end(self, whole: Chat, reply: list[int]) -> list[int]:
        """Where only the next message would end the turn, SFT would not teach the model to stop."""
        turns, eos = self._template.turns, self._tokenizer.eos_token_id
        if turns.closes_last_turn and not {*turns.ends, eos}.isdisjoint(reply):
            return []
        end = turns.end_of_call if whole.messages[-1].get("tool_calls") else turns.end_of_turn
        return [eos if end is None else end]

    def _add_whole_reply(self, row: dict[str, Any], example: Example, chat: Chat, spelling: Spelling) -> None:
        [reply] = example.completions
        if isinstance(reply, Chat) and (len(reply.messages) > 1 or has_more_than_text(reply.messages)):
            row[REPLY] = reply.packed()
        if has_more_than_text(chat.messages) and self._template.erased(chat.answered(reply), spelling):
            example.notes.add(EARLIER_TEXT_ERASED)

    def _as_written(self, reply: str, ids: list[int]) -> str:
        """Tool calls and reasoning in the template's own spelling, so that the text leads back to these ids."""
        [message, *others] = reply.messages if isinstance(reply, Chat) else [{}]
        if others or not any(map(message.get, ("tool_calls", *REASONING_KEYS))):
            return reply
        ends = {*self._template.turns.ends, self._tokenizer.eos_token_id}
        return self._tokenizer.decode(list(takewhile(lambda token: token not in ends, ids)))

    def _spaced(self, prompt: str, completion: str) -> str:
        touching = prompt[-1:].strip() and completion[:1].strip()
        return " " + completion if self._config.leading_space and touching else completion

    def _admit(self, example: Example, prompt: Prompt, row: dict[str, Any]) -> bool:
        if example.drop_reason:
            return False
        limit = getattr(self._config, self._limit_name) if self._limit_name else None
        roles = [role for role in self._roles if role in row]
        lengths = [len(row[f"{role}_ids"]) for role in roles]
        if not all(lengths):
            example.drop_reason = "empty completion"
        elif limit and max(lengths) > limit:
            example.drop_reason = f"completion over {self._limit_name}"
        if example.drop_reason:
            return False
        texts = roles if self._encoder.is_rendered(row["prompt"]) else ["prompt", *roles]
        if any(self._encoder.text.find_special(row[name]) for name in texts):
            example.notes.add("special token as text")
        if prompt.lost_turns:
            example.notes.add("oldest turns removed")
        report = self._report
        report.kept += 1
        report.shortened += prompt.shortened
        _tally(report.notes, sorted(example.notes))
        policies = [row.get("chosen_policy"), row.get("rejected_policy")]
        if all(policies):
            _tally(report.policy_pairs, ["--".join(sorted(map(str, policies)))])
        return True


def _tally(counts: dict[str, int], keys: Iterable[str]) -> None:
    for key in keys:
        counts[key] = counts.get(key, 0) + 1

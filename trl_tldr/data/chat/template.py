"""A tokenizer's chat template: the ids of a conversation, which of them the assistant wrote, and borrowing one."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from trl_tldr.data.chat.conversation import OPTIONS, Chat, Messages
from trl_tldr.data.chat.marks import MarkedMessages, Piece
from trl_tldr.data.chat.spellings import AS_GIVEN, Spelling, has_more_than_text, spellings, training_template
from trl_tldr.data.chat.turns import QUESTION, REPLY, TurnFrame
from trl_tldr.data.tokens import TextEncoder, common_prefix
from trl_tldr.errors import UserError

NO_TEMPLATE = (
    "The rows are conversations, but the tokenizer has no chat template. Use a chat model, or borrow the template of "
    "one with `data.chat_template`."
)
_PROBE = Chat([{"role": "user", "content": QUESTION}])


class RefusedChatError(UserError):
    """The template does not take this one conversation, as when its roles do not alternate."""


class ErasedContentError(UserError):
    """The template leaves out reasoning or tool calls. Without such rows the data would teach something else."""


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that a control token spelled out in a message stays text.

    Where the template would erase reasoning or tool calls, it looks for a `Spelling` in which they are kept.

    Args:
        imitates: The assistant's earlier turns are trained on, so their reasoning is kept too where it can be.
    """

    def __init__(self, tokenizer: Any, imitates: bool = False) -> None:
        if tokenizer.chat_template is None:
            raise UserError(NO_TEMPLATE)
        self._tokenizer, self._imitates, self._shown_roles = tokenizer, imitates, set[str]()
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents", "kwargs"}
        self.turns = TurnFrame(tokenizer, self._probed)

    def prompt(self, chat: Chat, spelling: Spelling | None = None) -> list[int]:
        """Up to where the assistant writes."""
        ending = {"add_generation_prompt": not chat.is_begun, "continue_final_message": chat.is_begun}
        spelling = spelling or self.spelling([chat], len(chat.messages) - chat.is_begun, **ending)
        return self.ids(chat, spelling, **ending)

    def split(
        self, chat: Chat, responses: Sequence[str], spelling: Spelling | None = None
    ) -> tuple[list[int], list[list[int]]]:
        """The prompt's ids and each response's. Joined, they are those of the whole conversation.

        The prompt is shorter than `prompt` gives where a template opens a new turn otherwise than a finished one.
        """
        spelling, answered = spelling or self.spelling_of(chat, responses), list(map(chat.answered, responses))
        wholes, opened = [self.ids(whole, spelling) for whole in answered], self.prompt(chat, spelling)
        if not chat.is_begun and wholes[0][: len(opened)] != opened:
            with suppress(RefusedChatError):  # the template may have rewritten earlier turns, which are no response
                [(start, _)] = self._spans(answered[0], wholes[0], spelling, [len(chat.messages)])
                opened = wholes[0][:start]
        shared = max(len(common_prefix(opened, *(whole[:-1] for whole in wholes))), 1)
        return wholes[0][:shared], [whole[shared:] for whole in wholes]

    def spelling_of(self, chat: Chat, responses: Sequence[str]) -> Spelling:
        return self.spelling(list(map(chat.answered, responses)), len(chat.messages) - chat.is_begun)

    def spelling(self, chats: Sequence[Chat], response_from: int, **options: bool) -> Spelling:
        """The first that keeps every tool call, and all of the messages from the number `response_from` on."""
        if not any(has_more_than_text(chat.messages) for chat in chats):
            return AS_GIVEN
        fitting, faults = [], list[UserError]()
        for spelling in self._spellings([message for chat in chats for message in chat.messages]):
            try:
                erased = [(chat, piece) for chat in chats for piece in self.erased(chat, spelling, **options)]
            except RefusedChatError as refusal:
                faults.append(refusal)
                continue
            needed = [(chat, piece) for chat, piece in erased if piece.turn >= response_from or _is_of_call(piece)]
            if needed:
                faults.append(_erasure(*needed[0]))
            elif erased and self._imitates:
                fitting.append(spelling)
            else:
                return spelling
        if not fitting:
            raise next((fault for fault in faults if isinstance(fault, ErasedContentError)), faults[0])
        return fitting[0]

    def erased(self, chat: Chat, spelling: Spelling, **options: bool) -> list[Piece]:
        """What the assistant wrote, but the template leaves out."""
        marked = MarkedMessages(chat.messages)
        shown = marked.places(self._filled(chat, spelling.applied(marked.messages), spelling.template, **options))
        turns = chat.turns_of("assistant")
        return [piece for piece in marked.pieces if piece.turn in turns and piece not in shown]

    def _spellings(self, messages: Messages) -> Iterator[Spelling]:
        for spelling in spellings(messages, str(self._tokenizer.chat_template)):
            yield spelling
            if self._training_template is not None:
                yield spelling._replace(template=self._training_template)

    @cached_property
    def _training_template(self) -> str | None:
        return training_template(self._tokenizer)

    def assistant_mask(self, chat: Chat, ids: list[int], spelling: Spelling) -> list[int]:
        """1 on what the assistant wrote among a whole conversation's `ids`, with the token that ends each turn."""
        mask = [0] * len(ids)
        for start, end in self._spans(chat, ids, spelling, [turn for turn in chat.turns_of("assistant") if turn]):
            if end is None:
                raise RefusedChatError(
                    "The chat template ends the assistant's turn with no token of its own, so `assistant_only_loss` "
                    "cannot tell the turns apart. Use `completion_only_loss`, or another `data.chat_template`."
                )
            mask[start:end] = [1] * (end - start)
        return mask

    def response_mask(self, chat: Chat, response: str, ids: list[int]) -> list[int]:
        """As `assistant_mask`, for the ids of `split`. It also covers a line end or EOS after the last turn."""
        mask = self.assistant_mask(chat.answered(response), ids, self.spelling_of(chat, [response]))
        end = len(mask) - mask[::-1].index(1)
        rest = [token for token in ids[end:] if token != self._tokenizer.eos_token_id]
        return mask if self._tokenizer.decode(rest).strip() else mask[:end] + [1] * (len(ids) - end)

    def _spans(self, chat: Chat, ids: list[int], spelling: Spelling, turns: list[int]) -> list[tuple[int, int | None]]:
        """Where these turns of the assistant's start and end in `ids`. None where no token ends one."""
        chat, cut = self._cut(chat)
        marked = MarkedMessages(chat.messages)
        messages = spelling.applied(marked.messages)
        text = self._filled(chat, messages, spelling.template)
        if marked.unmarked(text) != self._render(chat, spelling):
            raise RefusedChatError("refused by the chat template: its turns cannot be told apart")
        places = marked.places(text)

        def reach(start_of_text: str) -> int:
            return len(common_prefix(self._tokens(marked.unmarked(start_of_text), cut), ids))

        spans = []
        for turn in turns:
            # A later message can change how earlier ones are written, so only what follows the last is the opening.
            opened = self._filled(chat, messages[:turn], spelling.template, add_generation_prompt=True)
            before = [piece for piece in marked.places(opened) if piece.turn == turn - 1 and piece in places]
            if before:
                opened = text[: places[before[-1]]] + opened[opened.index(before[-1].mark) :]
            start = reach(opened)
            own = [at for piece, at in places.items() if piece.turn == turn]
            later = [at for piece, at in places.items() if piece.turn > turn]
            last_piece = max(start, reach(text[: max(own)])) if own else start
            limit = reach(text[: min(later)]) if later else len(ids)
            ends = (at + 1 for at in range(last_piece, limit) if ids[at] in self.turns.earlier_ends)
            spans.append((start, next(ends, len(ids) if turn == len(messages) - 1 else None)))
        return spans

    def between_turns(self, turn: dict[str, Any], replies: Messages, options: dict[str, Any]) -> list[int]:
        """From the token that ends such a turn of the assistant's, over the replies, to where it writes again.

        They are taken from a small conversation, because a template may rewrite the earlier turns of the real one.
        """
        before = Chat(_PROBE.messages, options=options).answered(Chat([turn]))
        chat = before.with_messages(before.messages + replies)
        spelling = self.spelling([chat], len(chat.messages), add_generation_prompt=True)
        chat, cut = self._cut(chat)
        text = self._render(chat, spelling, add_generation_prompt=True)
        ids = self._tokens(text[text.index(REPLY) :], cut)
        ends = [at for at, token in enumerate(ids) if token in self.turns.earlier_ends]
        if not ends:
            raise RefusedChatError(
                "refused by the chat template: it ends the assistant's turn with no token of its own"
            )
        return ids[ends[0] :]

    def spells_control_token(self, text: str) -> bool:
        return self._controls.search(text) is not None

    def spells_tag(self, messages: Messages) -> bool:
        """Whether a tool's result spells out any token of the template, such as the one that would close it."""
        return any(self._tags.search(str(one.get("content"))) for one in messages if one.get("role") == "tool")

    def is_that_of(self, tokenizer: Any) -> bool:
        return self._tokenizer.chat_template == tokenizer.chat_template

    def is_prompt(self, ids: Sequence[int]) -> bool:
        """Whether these ids end as this template's prompts do."""
        return list(ids[-len(self._frame[0]) :]) == self._frame[0]

    def closed(self, response: tuple[int, ...]) -> tuple[int, ...]:
        """With what follows its stop token in a finished turn."""
        return (*response, *self._frame[1]) if response[-1:] == (self.turns.end_of_turn,) else response

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        if QUESTION not in self.turns.two_turns:
            return [], []
        asked, whole = self.prompt(_PROBE), self.ids(_PROBE.answered(REPLY))
        opening = asked[len(common_prefix(asked, self.ids(_PROBE))) :]
        ends = [at for at, token in enumerate(whole) if token == self.turns.end_of_turn and at >= len(asked)]
        return opening or asked[-1:], whole[ends[0] + 1 :] if ends else []

    def _probed(self, messages: Messages, is_opened: bool) -> str:
        try:
            return self._filled(_PROBE, messages, None, add_generation_prompt=is_opened)
        except RefusedChatError:
            return ""

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        """Special tokens, and the turn markers of templates that do not call theirs special. Not those of reasoning."""
        rendered, added = self.turns.two_turns, self._tokenizer.added_tokens_decoder.values()
        markers = (t.content for t in added if t.special or (t.content in rendered and "think" not in t.content))
        return _any_of([*markers, *self._tokenizer.all_special_tokens])

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        """With every other added token that the template writes, as it does around calls, results and reasoning."""
        template, added = str(self._tokenizer.chat_template), self._tokenizer.added_tokens_decoder.values()
        return _any_of([token.content for token in added if token.content in template])

    @cached_property
    def _plain(self) -> TextEncoder:
        return TextEncoder(self._tokenizer, keeps_special_tokens=True)

    def ids(self, chat: Chat, spelling: Spelling = AS_GIVEN, **options: bool) -> list[int]:
        """`options` are those of `apply_chat_template`."""
        chat, cut = self._cut(chat)
        return self._tokens(self._render(chat, spelling, **options), cut)

    def _cut(self, chat: Chat) -> tuple[Chat, str | None]:
        """Each control token that is spelled out is cut in two, by the character that comes back too."""
        if not self.spells_control_token(packed := chat.packed()) and not self.spells_tag(chat.messages):
            return chat, None
        cut = next(character for character in _private_characters() if character not in packed)
        messages, tools, options = _with_cuts([chat.messages, chat.tools, chat.options], self._controls, cut)
        messages = [_with_cuts(one, self._tags, cut) if one["role"] == "tool" else one for one in messages]
        return Chat(messages, tools, options), cut

    def _tokens(self, text: str, cut: str | None) -> list[int]:
        """The pieces are tokenised apart, so that none can hold a control token whole."""
        if cut is None:
            return self._encode(text)
        first, *others = text.split(cut)
        pieces = self._plain.continuations(["\n"] * len(others), others)
        return self._encode(first) + [token for piece in pieces for token in piece]

    def _render(self, chat: Chat, spelling: Spelling, **options: bool) -> str:
        """Many templates pass over a role that they do not know, without an error."""
        messages = spelling.applied(chat.messages)
        text = self._filled(chat, messages, spelling.template, **options)
        for role in sorted({m["role"] for m in chat.messages if m["content"].strip()} - self._shown_roles):
            changed = [m | {"content": f"{m['content']}{REPLY}"} if m["role"] == role else m for m in messages]
            if self._filled(chat, changed, spelling.template, **options) == text:
                raise RefusedChatError(f"refused by the chat template: it has no place for the role `{role}`")
            self._shown_roles.add(role)
        return text

    def _filled(self, chat: Chat, messages: Messages, template: str | None, **options: bool) -> str:
        """These `messages`, with the tools and variables of `chat`."""
        if reserved := self._reserved.intersection(chat.options):
            raise UserError(f"`{OPTIONS}` has `{min(reserved)}`, which is no variable of a template. Remove it.")
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=chat.tools, chat_template=template, tokenize=False, **options, **chat.options
            )
        except Exception as error:  # a template is the model's own code
            raise RefusedChatError(f"refused by the chat template: {str(error).splitlines()[0]:.100}") from error

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted({text for text in texts if len(text.strip()) > 1}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_cuts(value: Any, tokens: re.Pattern[str], cut: str) -> Any:
    def halved(found: re.Match[str]) -> str:
        edge = re.search(r"(?<=.)\b(?=.)", found[0])  # where a tokenizer would split it anyway
        at = edge.start() if edge else 1
        return found[0][:at] + cut + tokens.sub(halved, found[0][at:])

    if isinstance(value, dict):
        return {_with_cuts(key, tokens, cut): _with_cuts(item, tokens, cut) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_cuts(item, tokens, cut) for item in value]
    return tokens.sub(halved, value) if isinstance(value, str) else value


def _private_characters() -> Iterator[str]:
    return map(chr, range(0xF0000, 0x110000))


def _is_of_call(piece: Piece) -> bool:
    return piece.kind in ("tool call", "arguments")


def _erasure(chat: Chat, piece: Piece) -> ErasedContentError:
    erased = "`tool_calls`" if _is_of_call(piece) else piece.kind
    return ErasedContentError(
        f"The chat template erases {erased} of the assistant's, in message {piece.turn + 1} of the conversation "
        f"{str(chat)!r:.120}. Give a template that keeps such content as `data.chat_template`, or remove that content."
    )

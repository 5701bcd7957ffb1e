"""From a row of any supported schema to one `Example`. Messages here leave naming the row to the caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import multimode
from typing import Any

from trl_tldr.data.chat import layouts
from trl_tldr.data.chat.conversation import Chat, messages_in, structured
from trl_tldr.data.config import COMPLETION_ROLES, PROMPT_ROLES, RATING_ROLES, DataConfig
from trl_tldr.data.feedback import LABEL, marks_bad_response, read_label
from trl_tldr.data.files import MAX_ROW_CHARACTERS, TOO_LARGE, require_columns
from trl_tldr.data.pairs import CUT_OFF, read_winner
from trl_tldr.data.rankings import OTHER_RATINGS, RESPONSES, TIE, pairs_in
from trl_tldr.data.tables import column_key
from trl_tldr.data.templates import PAPER_TEMPLATES, Draft, fill_template, split_ready_made, template_fields
from trl_tldr.errors import UserError

TEXT_LABELS = ("batch", "split", "chosen_policy", "rejected_policy")
# In order of preference: the authors' preprocessed rows hold the raw columns as well as their own.
_PROMPT_COLUMNS = layouts.TEXT_PROMPTS
_REFERENCE_COLUMNS = ("completion", "summary", "reference_response", "response", "output")
_SUMMARY_COLUMNS = (*_REFERENCE_COLUMNS, "answer")  # among prompts, `answer` is what a reward checks against
_OPENAI_COLUMNS = ("info", "summaries", "choice", "extra", "confidence")
_VERDICT_COLUMNS = ("a", "b", "winner")
_PAPER_EOS, _PAPER_PAD = "<|endoftext|>", "[PAD]"


@dataclass
class Example:
    draft: Draft
    completions: list[str] = field(default_factory=list)
    labels: dict[str, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    drop_reason: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # for reward functions
    winner: str | None = "a"  # where a pair's first completion stood in its row, or a tie
    given: str = ""  # the row's own prompt or fields, without the recipe's template and system prompt
    is_ranked: bool = False  # whether it is a pair of a ranking


def wanted_columns(config: DataConfig) -> frozenset[str]:
    known = (PROMPT_ROLES, layouts.COLUMNS, _SUMMARY_COLUMNS, _OPENAI_COLUMNS, _VERDICT_COLUMNS, TEXT_LABELS)
    return _named_columns(config).union(
        *known, map(config.column, RATING_ROLES), OTHER_RATINGS, ["votes", LABEL, CUT_OFF]
    )


def _named_columns(config: DataConfig) -> frozenset[str]:
    mapped = [config.column(role) for role in (*config.prompt_fields(), *COMPLETION_ROLES)]
    return frozenset([*mapped, *config.reward_keys])


def require_desirable(row: Mapping[str, Any]) -> None:
    """Unpaired preferences, as for KTO, mark a bad response with a false `label`. Elsewhere a 0 may name a class."""
    if marks_bad_response(row, has_layout_of_feedback=bool(row.keys() & {"completion", *layouts.WHOLE_COLUMNS})):
        raise UserError(
            f"the column `{LABEL}` is {row[LABEL]}, which marks a response to avoid, but SFT would imitate it. Keep "
            f"only the rows whose `{LABEL}` is true, or remove that column if it means something else."
        )


class RowParser:
    def __init__(self, config: DataConfig, eos_token: str | None) -> None:
        self._config = config
        self._wanted = wanted_columns(config)
        self._named = _named_columns(config)
        self._eos_token = eos_token or _PAPER_EOS

    def prompt(self, raw: Any) -> Example:
        """A row that needs no response, and whose fields go by their roles or by the user's column names."""
        row = self._flatten(raw)
        row = {self._config.column(key): value for key, value in row.items()} | row
        cell = self._response_cell(row, _REFERENCE_COLUMNS)
        if (example := self._dialogue(row, [cell])) is None and cell is None and "chosen" in row:
            example = self._dialogue(row, [row["chosen"]])
            example = example and replace(example, completions=[""])
        example = example or replace(self._example(row), completions=[_text(cell, "completion")])
        example.completions = [text for text in self._cleaned(example, row) if text.strip()]
        example.columns = {str(name).strip(): value for name, value in raw.items() if str(name).strip()}
        return example

    def completion(self, raw: Any) -> Example:
        row = self._flatten(raw)
        has_response = not row.keys().isdisjoint(self._response_columns(_SUMMARY_COLUMNS))
        if row.keys() >= {"prompt", *_VERDICT_COLUMNS} and not has_response:
            return self._winner(row)
        if LABEL not in self._named:
            require_desirable(row)
        example = self._answered(row)
        for name in self._config.reward_keys:
            if name not in row:
                raise UserError(f"no column {name!r}, which `reward_columns` names.")
            example.labels[name] = _text(row[name], name)
        return self._complete(example, row, example.completions)

    def feedback(self, raw: Any) -> list[Example]:
        """A response with its label, or a pair's chosen response as a good one and its rejected as a bad one."""
        row, column = self._flatten(raw), self._config.column(LABEL)
        is_vote = column not in row and (row.keys() >= {"a", "b"} or isinstance(row.get("summaries"), list))
        if (self._has_pair(row) or is_vote) and LABEL not in self._config.columns:
            pair = self._comparison(row)
            notes, texts = pair.notes - {"blank completion"}, pair.completions or ["", ""]
            sides = [replace(pair, labels={LABEL: is_good}, notes=set(notes)) for is_good in (True, False)]
            return [self._complete(side, row, [text]) for side, text in zip(sides, texts, strict=True)]
        example = self._answered(row)
        example.labels[LABEL] = read_label(row[_first_filled(row, [column], LABEL)], column)
        return [self._complete(example, row, example.completions)]

    def _has_pair(self, row: dict[str, Any]) -> bool:
        return any(not _is_blank(row.get(self._config.column(side))) for side in ("chosen", "rejected"))

    def _answered(self, row: dict[str, Any]) -> Example:
        """A prompt with one response."""
        if (example := self._dialogue(row, [self._response_cell(row, _SUMMARY_COLUMNS)])) is None:
            example = self._example(row)
            column = _first_filled(row, self._response_columns(_SUMMARY_COLUMNS), "completion")
            example.completions = [_text(row[column], column)]
        return example

    def _response_columns(self, usual: Sequence[str]) -> Sequence[str]:
        return [self._config.column("completion")] if "completion" in self._config.columns else usual

    def _response_cell(self, row: dict[str, Any], usual: Sequence[str]) -> Any:
        columns = self._response_columns(usual)
        if "completion" not in self._config.columns and row.keys().isdisjoint(columns):
            return None
        return row[_first_filled(row, columns, "completion")]

    def comparisons(self, raw: Any) -> list[Example]:
        """A row's one pair, or every pair of its ranking."""
        row, column = self._flatten(raw), self._config.column
        is_ranking = column(RESPONSES) in row or RESPONSES in self._config.columns
        if not is_ranking or self._has_pair(row) or row.keys() >= {*_VERDICT_COLUMNS}:
            return [self._comparison(row)]
        _first_filled(row, [column(RESPONSES)], RESPONSES)  # refuses a mapped column that is not there
        examples = []
        for chosen, rejected, drop_reason in pairs_in(row, column):
            example = self._comparison(row | {column("chosen"): chosen, column("rejected"): rejected})
            example.is_ranked, example.drop_reason = True, example.drop_reason or drop_reason
            example.winner = TIE if drop_reason == TIE else example.winner
            examples.append(example)
        return examples

    def _comparison(self, row: dict[str, Any]) -> Example:
        if "winner" not in row and row.keys() >= {"a", "b", "votes"}:
            row["winner"] = _majority(row["votes"])
        if row.keys() >= {"prompt", *_VERDICT_COLUMNS} and self._config.column("chosen") not in row:
            return self._verdict(row)
        sides = [self._config.column(role) for role in ("chosen", "rejected")]
        if row.keys() >= {*sides} and (found := self._dialogue(row, ["" if row[s] is None else row[s] for s in sides])):
            return self._complete(self._labelled(found, row), row, found.completions)
        if not row.keys() >= {*sides} and self._dialogue(row, [next(filter(None, map(row.get, sides)), None)]):
            _first_filled(row, [side for side in sides if side not in row][:1], "chosen")
        example = self._example(row)
        mapped = "chosen" in self._config.columns or "rejected" in self._config.columns
        is_raw = isinstance(row.get("summaries"), list) or ("summaries" in row and "chosen" not in row)
        if is_raw and not mapped:
            pair = _ranked_pair(row)
            if not pair:
                example.drop_reason = "no choice"
                return example
            texts = [_text(summary["text"], "summaries") for summary in pair]
            row |= {"chosen_policy": pair[0].get("policy"), "rejected_policy": pair[1].get("policy")}
            was_judged = all(summary["text"] is not None for summary in pair)
        else:
            texts = [self._value(row, "chosen"), self._value(row, "rejected")]
            was_judged = "query" in row and all(texts)
        # OpenAI's labellers really judged some blank samples; elsewhere a blank cell is missing data.
        return self._complete(self._labelled(example, row), row, texts, keep_one_blank=was_judged)

    def _labelled(self, example: Example, row: dict[str, Any]) -> Example:
        example.labels = {name: None if _is_blank(row.get(name)) else str(row[name]) for name in TEXT_LABELS}
        example.labels["confidence"] = _confidence(row, example.notes)
        return example

    def _verdict(self, row: dict[str, Any]) -> Example:
        """A judge's or a voter's row. Its prompt is the one that was shown, so no template applies."""
        messages, winner = messages_in(row["prompt"]), read_winner(row["winner"])
        if messages:
            example = self._in_chat(layouts.chat_in(row, messages))
        else:
            example = self._as_configured(_plain(_text(row["prompt"], "prompt")), row)
        if self._config.cut_field() == "prompt":
            example = self._cut_if_asked(example)
        if winner not in ("a", "b"):
            example.drop_reason = example.drop_reason or ("tie" if winner else "no verdict")
        example.labels, example.winner = dict.fromkeys((*TEXT_LABELS, "confidence")), winner
        texts = [_text(row[side], side) for side in ("ab" if winner == "a" else "ba")]
        return self._complete(example, row, texts, keep_one_blank=True)

    def _winner(self, row: dict[str, Any]) -> Example:
        """A verdict's better response, as one to imitate."""
        example = self._verdict(row)
        if example.winner in (structured(row.get(CUT_OFF), CUT_OFF, list) or ()):
            example.drop_reason = "winner did not end"
        example.labels, example.notes = {}, set()
        return self._complete(example, row, example.completions[:1])

    def _flatten(self, raw: Any) -> dict[str, Any]:
        """Lower-case the keys and lift OpenAI's nested `info` and `extra` to the top."""
        require_columns(raw)
        row: dict[str, Any] = {}
        for name, value in raw.items():
            key = column_key(name)
            if key in row and key in self._wanted:
                raise UserError(f"two columns are named {key!r} but for case or spaces. Rename one.")
            row[key] = value
        for nested in (row.get("info"), row.get("extra")):
            if isinstance(nested, dict):
                row |= {column_key(name): value for name, value in nested.items() if row.get(column_key(name)) is None}
        return row

    def _value(self, row: dict[str, Any], role: str) -> str:
        column = _first_filled(row, [self._config.column(role)], role)
        return _text(row[column], column)

    def _dialogue(self, row: dict[str, Any], answers: list[Any]) -> Example | None:
        config = self._config
        if config.template is not None or config.columns.keys() & {"post", "article"}:
            return None
        if "prompt" in config.columns:
            row = row | {"prompt": row[_first_filled(row, [config.column("prompt")], "prompt")]}
        if (dialogue := layouts.read_dialogue(row, answers, config.chat)) is None:
            return None
        example = self._cut_if_asked(self._in_chat(dialogue.prompt))
        example.completions = [_text(response, "completion") for response in dialogue.responses]
        example.drop_reason = dialogue.drop_reason or example.drop_reason
        if dialogue.has_nameless_call:  # which a template would write with an empty name
            example.drop_reason = example.drop_reason or "tool call without a name"
        return example

    def _in_chat(self, chat: Chat, last: Draft | None = None) -> Example:
        """`last` is the draft of the user's last message."""
        config, asked = self._config, [chat.messages[at]["content"] for at in chat.turns_of("user")]
        if not asked:
            return replace(_plain(""), drop_reason="no message has the role `user`")
        if not "".join(asked).strip():
            return _plain("")
        if not config.append_eos:
            raise UserError("a conversation ends as its template says, so `append_eos` must be true.")
        messages = layouts.chat_in({"system": config.system_prompt}, chat.messages).messages
        packed = _text(Chat(messages, chat.tools, config.chat_template_kwargs | chat.options).packed(), "prompt")
        return Example(replace(last or split_ready_made(asked[-1]), chat=packed), given=chat)

    def _as_configured(self, example: Example, row: dict[str, Any]) -> Example:
        """Plain text, or with `chat` a message of the user's."""
        config = self._config
        if example.drop_reason is None and config.chat:
            chat = layouts.chat_in(row, Chat.of(example.draft.render()).messages)
            example.draft = self._in_chat(chat, example.draft).draft
        elif example.drop_reason is None and (config.system_prompt or config.chat_template_kwargs):
            raise UserError("the row is plain text, so `system_prompt` and `chat_template_kwargs` need `chat: true`.")
        return example

    def _example(self, row: dict[str, Any]) -> Example:
        return self._as_configured(self._text_example(row), row)

    def _text_example(self, row: dict[str, Any]) -> Example:
        config = self._config
        if config.template is not None:
            values = {name: self._value(row, name) for name in template_fields(config.template)}
            return self._templated(config.template, values, max(values, key=lambda name: len(values[name])))
        roles = [role for role in _PROMPT_COLUMNS if role in config.columns] or _PROMPT_COLUMNS
        role_of = {config.column(role): role for role in roles}
        role = role_of[_first_filled(row, list(role_of), "prompt")]
        if role not in PAPER_TEMPLATES:
            return self._ready_made(self._value(row, role), is_preprocessed=role == "query")
        values = {
            name: self._value(row, name) if name in row or name in config.columns else ""
            for name in template_fields(PAPER_TEMPLATES[role])
        }
        values |= {name: values[name].strip() for name in values.keys() & {"subreddit"}}  # a name, not prose
        return self._templated(PAPER_TEMPLATES[role], values, role)

    def _templated(self, template: str, values: dict[str, str], main_field: str) -> Example:
        example = Example(fill_template(template, values, main_field, may_cut=template in PAPER_TEMPLATES.values()))
        example.given = " | ".join(values[name] for name in sorted(values))
        if not values[main_field].strip():
            example.drop_reason = "empty prompt"
        elif cut_field := self._cut_field(list(values)):
            example.draft = fill_template(template, values, cut_field, may_cut=True)
        example.notes = {f"empty {name}" for name, value in values.items() if not value.strip()}
        return example

    def _ready_made(self, prompt: str, is_preprocessed: bool) -> Example:
        if is_preprocessed:
            prompt = prompt.replace(_PAPER_PAD, "").strip()
        return self._cut_if_asked(_plain(prompt)) if prompt.strip() else _plain(prompt)

    def _cut_if_asked(self, example: Example) -> Example:
        """For a prompt that came whole."""
        if self._cut_field(["prompt"]):
            example.draft = replace(example.draft, may_cut=True)
        return example

    def _cut_field(self, fields: list[str]) -> str | None:
        name = self._config.cut_field()
        if name is not None and name not in fields:
            raise UserError(
                f"`truncate_column` is {name!r}, but this prompt is made of {', '.join(fields)}. Change or remove it."
            )
        return name

    def _cleaned(self, example: Example, row: dict[str, Any]) -> list[str]:
        texts = example.completions
        if "query" in row and example.draft.chat is None:
            texts = [text.replace(_PAPER_PAD, "").removesuffix(_PAPER_EOS) for text in texts]
        return texts if example.draft.chat else [text.removesuffix(self._eos_token) for text in texts]

    def _complete(
        self, example: Example, row: dict[str, Any], texts: list[str], keep_one_blank: bool = False
    ) -> Example:
        example.completions = self._cleaned(replace(example, completions=texts), row)
        blanks = sum(not text.strip() for text in example.completions)
        if blanks > keep_one_blank:
            example.drop_reason = example.drop_reason or "empty completion"
        elif blanks:
            example.notes.add("blank completion")
        if len(set(example.completions)) < len(texts):
            example.notes.add("identical completions")
        return example


def _plain(prompt: str) -> Example:
    return (
        Example(split_ready_made(prompt), given=prompt)
        if prompt.strip()
        else Example(Draft(("", ""), ""), drop_reason="empty prompt")
    )


def _majority(votes: Any) -> str | None:
    modes = multimode(filter(None, map(read_winner, structured(votes, "votes", list) or ())))
    return "tie" if len(modes) > 1 else next(iter(modes), None)


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN != NaN


def _first_filled(row: dict[str, Any], columns: Sequence[str], role: str) -> str:
    present = [column for column in columns if column in row]
    if not present:
        raise UserError(
            f"no column {' or '.join(map(repr, columns))}; the row has {str(list(row))[1:-1]:.300}. "
            f"Name yours in the recipe with `data.columns: {{{role}: NAME}}`, or check `data.template`."
        )
    return next((column for column in present if not _is_blank(row[column])), present[0])


def _text(value: Any, column: str) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict | bytes | bool):
        raise UserError(f"{column!r} holds the {type(value).__name__} {value!r:.60}. Store it as text.")
    text = value if isinstance(value, str) else str(value)
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(TOO_LARGE)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{column!r} holds half a Unicode character, {text[error.start]!a}. Remove it.") from None
    return text


def _ranked_pair(row: dict[str, Any]) -> list[dict[str, Any]]:
    """OpenAI's two summaries, the winner first; none if no choice was made."""
    pair, choice = row["summaries"], row.get("choice")
    if not (isinstance(pair, list) and len(pair) == 2 and all(isinstance(s, dict) and "text" in s for s in pair)):
        raise UserError(
            f"'summaries' is {pair!r:.60}, but it must be a list of two objects with a 'text'. "
            "In a flat table, use the columns chosen and rejected."
        )
    if "choice" not in row:
        raise UserError("no column 'choice'. Add it: 0 if the first summary is better, 1 if the second is.")
    if _is_blank(choice):
        return []
    if isinstance(choice, bool) or choice not in (0, 1, "0", "1"):
        raise UserError(f"'choice' is {choice!r:.40}. Write 0 if the first summary is better, 1 if the second is.")
    return pair[::-1] if int(choice) else pair


def _confidence(row: dict[str, Any], notes: set[str]) -> int | None:
    if _is_blank(row.get("confidence")):
        return None
    digits = str(row["confidence"]).strip().removesuffix(".0")
    if digits.isdecimal() and len(digits) < 10:
        return int(digits)
    notes.add("unreadable confidence")
    return None

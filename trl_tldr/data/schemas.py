"""From a row of any supported schema to one `Example`. Messages here leave naming the row to the caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trl_tldr.data.config import COMPLETION_ROLES, PROMPT_ROLES, DataConfig
from trl_tldr.data.files import MAX_ROW_CHARACTERS, TOO_LARGE, column_key, require_columns
from trl_tldr.data.pairs import read_winner
from trl_tldr.data.templates import PAPER_TEMPLATES, Draft, fill_template, split_ready_made, template_fields
from trl_tldr.errors import UserError

TEXT_LABELS = ("batch", "split", "chosen_policy", "rejected_policy")
# In order of preference: the authors' preprocessed rows hold the raw columns as well as their own.
_PROMPT_COLUMNS = ("prompt", "post", "article", "query")
_SUMMARY_COLUMNS = ("completion", "summary", "reference_response")
_OPENAI_COLUMNS = ("info", "summaries", "choice", "extra", "confidence")
_CHAT_COLUMNS = ("messages", "conversations")  # read only to refuse them by name
_VERDICT_COLUMNS = ("a", "b", "winner")
_PAPER_EOS, _PAPER_PAD = "<|endoftext|>", "[PAD]"


@dataclass
class Example:
    draft: Draft
    completions: list[str] = field(default_factory=list)
    labels: dict[str, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    drop_reason: str | None = None


def wanted_columns(config: DataConfig) -> frozenset[str]:
    mapped = [config.column(role) for role in (*config.prompt_fields(), *COMPLETION_ROLES)]
    return frozenset([*mapped, *config.reward_keys]).union(
        PROMPT_ROLES, _PROMPT_COLUMNS, _SUMMARY_COLUMNS, _OPENAI_COLUMNS, _CHAT_COLUMNS, _VERDICT_COLUMNS, TEXT_LABELS
    )


class RowParser:
    def __init__(self, config: DataConfig, eos_token: str | None) -> None:
        self._config = config
        self._wanted = wanted_columns(config)
        self._eos_token = eos_token or _PAPER_EOS

    def prompt(self, fields: dict[str, str]) -> Example:
        """A prompt alone, whose fields go by their roles or by the user's column names."""
        row = self._flatten(fields)
        return self._example({self._config.column(key): value for key, value in row.items()} | row)

    def summary(self, raw: Any) -> Example:
        row = self._flatten(raw)
        example = self._example(row)
        mapped = "completion" in self._config.columns
        column = _first_filled(row, [self._config.column("completion")] if mapped else _SUMMARY_COLUMNS, "completion")
        for name in self._config.reward_keys:
            if name not in row:
                raise UserError(f"no column {name!r}, which `reward_columns` names.")
            example.labels[name] = _text(row[name], name)
        return self._complete(example, row, [_text(row[column], column)])

    def comparison(self, raw: Any) -> Example:
        row = self._flatten(raw)
        if row.keys() >= {"prompt", *_VERDICT_COLUMNS} and self._config.column("chosen") not in row:
            return self._verdict(row)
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
        example.labels = {name: None if _is_blank(row.get(name)) else str(row[name]) for name in TEXT_LABELS}
        example.labels["confidence"] = _confidence(row, example.notes)
        # OpenAI's labellers really judged some blank samples; elsewhere a blank cell is missing data.
        return self._complete(example, row, texts, keep_one_blank=was_judged)

    def _verdict(self, row: dict[str, Any]) -> Example:
        """A judge's or a voter's row. Its prompt is the one that was shown, so no template applies."""
        prompt, winner = _text(row["prompt"], "prompt"), read_winner(row["winner"])
        if not prompt.strip():
            return Example(Draft(("", ""), ""), drop_reason="empty prompt")
        if winner not in ("a", "b"):
            return Example(split_ready_made(prompt), drop_reason="tie" if winner else "no verdict")
        example = Example(split_ready_made(prompt), labels=dict.fromkeys((*TEXT_LABELS, "confidence")))
        texts = [_text(row[side], side) for side in ("ab" if winner == "a" else "ba")]
        return self._complete(example, row, texts, keep_one_blank=True)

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

    def _example(self, row: dict[str, Any]) -> Example:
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
        example = Example(fill_template(template, values, main_field))
        if not values[main_field].strip():
            example.drop_reason = "empty prompt"
        elif cut_field := self._cut_field(list(values)):
            example.draft = fill_template(template, values, cut_field)
        example.notes = {f"empty {name}" for name, value in values.items() if not value.strip()}
        return example

    def _ready_made(self, prompt: str, is_preprocessed: bool) -> Example:
        if is_preprocessed:
            prompt = prompt.replace(_PAPER_PAD, "").strip()
        if not prompt.strip():
            return Example(Draft(("", ""), ""), drop_reason="empty prompt")
        self._cut_field(["prompt"])
        return Example(split_ready_made(prompt))

    def _cut_field(self, fields: list[str]) -> str | None:
        name = self._config.cut_field()
        if name is not None and name not in fields:
            raise UserError(
                f"`truncate_column` is {name!r}, but this prompt is made of {', '.join(fields)}. Change or remove it."
            )
        return name

    def _complete(
        self, example: Example, row: dict[str, Any], texts: list[str], keep_one_blank: bool = False
    ) -> Example:
        if "query" in row:
            texts = [text.replace(_PAPER_PAD, "").removesuffix(_PAPER_EOS) for text in texts]
        example.completions = [text.removesuffix(self._eos_token) for text in texts]
        blanks = sum(not text.strip() for text in example.completions)
        if blanks > keep_one_blank:
            example.drop_reason = example.drop_reason or "empty completion"
        elif blanks:
            example.notes.add("blank completion")
        if len(set(example.completions)) < len(texts):
            example.notes.add("identical completions")
        return example


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN != NaN


def _first_filled(row: dict[str, Any], columns: Sequence[str], role: str) -> str:
    present = [column for column in columns if column in row]
    if not present:
        if chat := next((name for name, value in row.items() if _is_chat(value)), None):
            raise _conversational(chat)
        raise UserError(
            f"no column {' or '.join(map(repr, columns))}; the row has {str(list(row))[1:-1]:.300}. "
            f"Name yours in the recipe with `data.columns: {{{role}: NAME}}`, or check `data.template`."
        )
    return next((column for column in present if not _is_blank(row[column])), present[0])


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, dict) and ("role" in m or "from" in m) for m in value[:1])


def _conversational(column: str) -> UserError:
    return UserError(
        f"{column!r} holds chat messages, and a recipe reads plain text. Pass conversational datasets directly to "
        "trl_tldr.SFTTrainer, RewardTrainer or DPOTrainer."
    )


def _text(value: Any, column: str) -> str:
    if value is None or value != value:
        return ""
    if _is_chat(value):
        raise _conversational(column)
    if isinstance(value, list | dict | bytes | bool):
        raise UserError(f"{column!r} holds the {type(value).__name__} {value!r:.60}. Store it as text.")
    text = str(value)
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

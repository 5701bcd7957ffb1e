"""Prompt templates, and the split of a prompt into the text that may be cut and the frame that may not."""

import re
from dataclasses import dataclass
from functools import cache
from string import Formatter

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.tables import column_key
from trl_tldr.errors import UserError

# Keyed by the field that holds the text. The paper's news template ends in a newline, which its code strips for
# training; leaving it out here gives every stage the same prompt.
PAPER_TEMPLATES = {
    "post": "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:",
    "article": "Article:\n{article}\n\nTL;DR:",
}

# The frame of a ready-made prompt. Its head is the paper's, or a few short lines above a long one.
_HEAD = re.compile(r"SUBREDDIT: .*\n+TITLE: .*\n+POST: |Article:\n|(?:.{0,80}\n){1,6}(?=.{81})")
# Its cue is a short last line, or a last word that ends in a colon.
_CUE = re.compile(r"(?:\n\n?\S.{0,79}|\s\S{1,20}:)\s*\Z")
_CUE_WINDOW = 200


@dataclass(frozen=True)
class Draft:
    """A prompt before truncation: `text` stands between each two pieces of `frame`.

    With a `chat`, which is packed, they make the user's last message in it. Only a format or the user knows whether
    `text` can lose its end and still ask the same, which `may_cut` says.
    """

    frame: tuple[str, ...]
    text: str
    chat: str | None = None
    may_cut: bool = False

    def render(self, end: int | None = None) -> str:
        text = self.text[:end].join(self.frame)
        if self.chat is None:
            return text
        chat = Chat.unpack(self.chat)
        chat.messages[chat.turns_of("user")[-1]]["content"] = text
        return chat.with_messages(chat.messages)


@cache
def parse_template(template: str) -> tuple[tuple[str, str | None], ...]:
    """Pairs of literal text and the lower-cased name of the field after it, if any."""
    fix = "Use plain {column} placeholders, and {{ or }} for a literal brace."
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"`template` {template!r} is malformed: {error}. {fix}") from None
    for _, name, spec, conversion in parts:
        if name is not None and (spec or conversion or not re.fullmatch(r"(?!\d+$)\w[\w -]*", name)):
            raise UserError(f"`template` {template!r} has a placeholder that is not a column name. {fix}")
    if not any(name for _, name, _, _ in parts):
        raise UserError(f"`template` {template!r} has no placeholder, so every prompt would be the same. {fix}")
    return tuple((literal, name and column_key(name)) for literal, name, _, _ in parts)


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in parse_template(template) if name))


def fill_template(template: str, values: dict[str, str], cut_field: str, may_cut: bool) -> Draft:
    frame = [""]
    for literal, name in parse_template(template):
        frame[-1] += literal
        if name == cut_field:
            frame.append("")
        elif name:
            frame[-1] += values[name]
    return Draft(tuple(frame), values[cut_field], may_cut=may_cut)


def field_of_prompt(prompt: str) -> str:
    """The field that holds the text of prompts like this one: that of a paper's template, or else `prompt` itself."""
    fitting = (name for name, template in PAPER_TEMPLATES.items() if prompt.startswith(template.partition("{")[0]))
    return next(fitting, "prompt")


def split_ready_made(prompt: str) -> Draft:
    """Find the frame of a prompt that came without a template, so that a cut spares its head and final cue."""
    cue = _CUE.search(prompt, max(1, len(prompt) - _CUE_WINDOW))
    end = cue.start() if cue else len(prompt)
    head = _HEAD.match(prompt, 0, end)
    start = head.end() if head else 0
    is_papers = field_of_prompt(prompt) != "prompt" and prompt.rstrip().endswith("TL;DR:")
    return Draft((prompt[:start], prompt[end:]), prompt[start:end], may_cut=is_papers)

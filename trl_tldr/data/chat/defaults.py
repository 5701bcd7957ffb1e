"""A chat template that has a system prompt and variables built in, for programs that know nothing of a recipe."""

from collections.abc import Mapping
from typing import Any


def build_in_defaults(tokenizer: Any, system_prompt: str | None, variables: Mapping[str, Any]) -> None:
    """As in training, a conversation's own system prompt and a caller's own variables win."""
    lines = [_set_if(f"{name} is not defined", name, repr(value)) for name, value in variables.items()]
    if system_prompt and system_prompt.strip():
        opening = [{"role": "system", "content": system_prompt}]
        lines.append(_set_if("messages[0]['role'] != 'system'", "messages", f"{opening!r} + messages"))
    preamble, template = "".join(lines), tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: preamble + text for name, text in template.items()}
    elif template is not None:
        tokenizer.chat_template = preamble + template


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}\n"  # Jinja drops that line break

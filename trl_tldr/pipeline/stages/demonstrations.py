"""SFT's `demonstrate`: a function that writes the response to each of some prompts."""

from collections.abc import Iterable
from typing import Any

from trl_tldr.data.chat.conversation import Chat, messages_in
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.environment import Code
from trl_tldr.records import Row
from trl_tldr.rollouts.environment import Environment
from trl_tldr.rollouts.episode import Example, columns_of
from trl_tldr.rollouts.time_limit import resolved


def demonstrations(examples: Iterable[Example], code: Code, key: str, environment: Environment | None) -> list[Row]:
    """Rows for SFT, whose prompts are as the policy will get them. One without a response is dropped on loading."""
    rows = []
    for example in examples:
        prompt: Any = prompt_of(example)
        if environment is not None:
            with environment.scope():
                [(place, chat)] = environment.open([example])
            prompt = Chat(chat.messages, place.schemas, chat.options)
        row = prompt.columns() if isinstance(prompt, Chat) else {"prompt": prompt}
        rows.append(row | {"completion": _response(code, key, example, is_chat=isinstance(prompt, Chat))})
    return rows


def _response(code: Code, key: str, example: Example, is_chat: bool) -> Any:
    place = f"the row with the prompt {str(prompt_of(example))[-200:]!r}"
    try:
        with code.scope():
            response = resolved(code.function(columns_of(example)))
    except Exception as error:  # the user's own code
        raise UserError(f"`{key}` failed on {place}. {type(error).__name__}: {error}") from error
    if response is None or isinstance(response, str):
        return response or ""
    if not (is_chat and isinstance(response, list) and messages_in(response)):
        kinds = "text, messages or None" if is_chat else "text or None, since the prompts are plain text"
        raise UserError(f"`{key}` must return {kinds}, but gave {response!r:.80} for {place}.")
    return response

"""Where a language model runs, and how it replies."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from trl_tldr.errors import UserError

_ADDRESS = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?")
OF_SERVERS = ("base_url", "workers", "retries", "timeout")  # the settings that only a served model reads
_MINIMUMS = {"temperature": 0, "max_tokens": 1, "workers": 1, "retries": 0, "timeout": 0.001}


def setting(default: Any, meaning: str, metavar: str | None = None) -> Any:
    """A field from which both a flag and a recipe's key are made. `meaning` is their help."""
    return field(default=default, metadata={"help": meaning, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    temperature: float | None = setting(
        None, "By default 0, and the model's own in the `nplus` mode or where the model takes none."
    )
    max_tokens: int | None = setting(None, "In a reply. By default 512, or 8,192 for a model that reasons.")
    reasoning_effort: str | None = setting(
        None, "Such as `low` or `high`, for a server or a chat template that takes it.", "LEVEL"
    )
    base_url: str | None = setting(
        None, "Of an OpenAI-compatible server. The key comes from `OPENAI_API_KEY`, and is never saved."
    )
    workers: int = setting(8, "Calls to a server at once.")
    retries: int = setting(5, "Of a call that meets a rate limit, a server error or a time-out.")
    timeout: float = setting(120.0, "Seconds for one call.")
    quantization: Literal["bf16", "8bit", "4bit", None] = setting(None, "Of a local judge, which is otherwise fp32.")

    def __post_init__(self) -> None:
        for name, least in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and not least <= value < 1e9:
                raise UserError(f"The judge's `{name}` is {value}, but must be finite and at least {least}.")
        if self.base_url is not None and not _ADDRESS.fullmatch(self.base_url):
            raise UserError(
                "The judge's base URL must look like http://localhost:8080/v1, without a password or query. Put the "
                "key in OPENAI_API_KEY."
            )

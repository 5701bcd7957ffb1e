"""A model behind any OpenAI-compatible server."""

import math
import os
import re
import time
from typing import Any

import openai

from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.language_model import Answer, LanguageModel, Request
from trl_tldr.evaluation.judges.ledger import CallFailedError, RefusedError

KEY_VARIABLE = "OPENAI_API_KEY"
ALTERNATIVES = 20  # the most that OpenAI's API gives for a token
GARBLED_PAUSE_SECONDS = 0.5


class ServedModel(LanguageModel):
    """The client retries rate limits, server errors and time-outs, with growing pauses, `retries` times a call."""

    def __init__(
        self, model: str, base_url: str | None = None, workers: int = 8, retries: int = 5, timeout: float = 120.0
    ) -> None:
        self.model, self.name, self.workers, self.retries = model, f"openai:{model}", workers, retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that no key has, such as a curly quote. Set it again.")
        self._lacks_key = not (self._key or base_url or os.environ.get("OPENAI_BASE_URL"))
        self._client = openai.OpenAI(
            api_key=self._key or "none", base_url=base_url, max_retries=retries, timeout=timeout
        )
        self._limit_name = "max_tokens"

    def require_ready(self) -> None:
        if self._lacks_key:
            raise UserError(f"{self.name} needs the {KEY_VARIABLE} environment variable, or another server's base URL.")

    def respond(self, request: Request) -> Answer:
        self.require_ready()
        for _ in range(self.retries + 1):
            try:
                return self._read(self._call(request), request)
            except (ValueError, TypeError, AttributeError, IndexError) as error:
                if isinstance(error, UserError):
                    raise
                time.sleep(GARBLED_PAUSE_SECONDS)
        raise CallFailedError("the server's response is not a chat completion")

    def _call(self, request: Request) -> Any:
        limit_name = self._limit_name
        options: dict[str, Any] = {limit_name: max(request.max_tokens, 1)}
        options |= {} if request.temperature is None else {"temperature": request.temperature}
        options |= {"logprobs": True, "top_logprobs": ALTERNATIVES} if request.options else {}
        messages: Any = request.messages()
        try:
            return self._client.chat.completions.create(model=self.model, messages=messages, **options)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise UserError(f"The server refused the key (status {error.status_code}). Check {KEY_VARIABLE}.") from None
        except openai.NotFoundError as error:
            raise UserError(
                f"The server has no such model or route. Check the name and the base URL. {self._plain(error)}"
            ) from None
        except openai.APIError as error:
            if getattr(error, "status_code", None) not in (400, 413, 422):
                raise CallFailedError(self._plain(error)) from None
            if limit_name == "max_tokens" and "max_completion_tokens" in str(error):
                self._limit_name = "max_completion_tokens"  # OpenAI's newer models know only this name
                return self._call(request)
            if re.search("(?i)unsupported|not support", str(error)):
                raise UserError(f"The server refuses the judge's settings: {self._plain(error)}") from None
            is_about_text = re.search("(?i)context|too (long|large)|content.(filter|policy)", str(error))
            raise (RefusedError if is_about_text else CallFailedError)(self._plain(error)) from None

    def _read(self, response: Any, request: Request) -> Answer:
        choice = response.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise CallFailedError(f"the server broke off its reply ({choice.finish_reason})")
        content = choice.message.content or ""
        text = self._without_key(
            content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        )
        if not request.options:
            is_cut = choice.finish_reason in ("length", "model_length", "max_tokens", "content_filter")
            return Answer(text, problem=f"cut off ({choice.finish_reason})" if is_cut else None)
        if choice.logprobs is None:
            raise UserError(f"{self.name} gives no token probabilities, which this audit needs. Use another server.")
        seen = choice.logprobs.content[0].top_logprobs if choice.logprobs.content else []
        chances = [
            sum(math.exp(top.logprob) for top in seen if top.token.strip() == option) for option in request.options
        ]
        return Answer(text, chances) if any(chances) else Answer(text, problem="no option among the likeliest tokens")

    def _plain(self, error: Exception) -> str:
        return self._without_key(" ".join(str(error).split()))[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # a shorter one is a placeholder

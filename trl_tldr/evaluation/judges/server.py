"""A model behind any OpenAI-compatible server."""

import logging
import math
import os
import re
import threading
import time
from contextlib import suppress
from typing import Any

import openai

from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.language_model import REPLY_TOKENS, Answer, LanguageModel, Request
from trl_tldr.evaluation.judges.ledger import CallFailedError, RefusedError
from trl_tldr.evaluation.judges.settings import JudgeSettings

logger = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"
ALTERNATIVES = 20  # the most that OpenAI's API gives for a token
GARBLED_PAUSE_SECONDS = 0.5
PROBE = "Reply with the word OK."
MODERATED = "refused by the provider's moderation"
CUT_OFF = ("length", "model_length", "max_tokens")


class ServedModel(LanguageModel):
    """The client retries rate limits, server errors and time-outs, with growing pauses, `retries` times a call.

    One short trial call comes first. It shows whether the model is there, and whether it reasons.
    """

    def __init__(self, model: str, settings: JudgeSettings) -> None:
        self.model, self.name, self.workers, self.settings = model, f"openai:{model}", settings.workers, settings
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that no key has, such as a curly quote. Set it again.")
        self._lacks_key = not (self._key or settings.base_url or os.environ.get("OPENAI_BASE_URL"))
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=settings.base_url,
            max_retries=settings.retries,
            timeout=settings.timeout,
        )
        self.reasons = settings.reasoning_effort not in (None, "none")
        self._limit_name, self._takes_temperature = "max_tokens", True
        self._lock, self._is_probed, self._sent_limit = threading.Lock(), False, 0

    def require_ready(self) -> None:
        try:
            self._probe()
        except CallFailedError as error:
            raise UserError(f"{self.name} gave no answer to a trial call: {error} Check that it is up.") from None

    def respond(self, request: Request) -> Answer:
        with suppress(CallFailedError):
            self._probe()
        limit = self.limit_for(request)
        answer = self._answer(request)
        # A model that reasons only on hard questions can pass the trial without showing it.
        return self._answer(request) if answer.is_cut_off and self.limit_for(request) > limit else answer

    def _probe(self) -> None:
        if self._lacks_key:
            raise UserError(f"{self.name} needs the {KEY_VARIABLE} environment variable, or another server's base URL.")
        trial = Request((PROBE,), self.settings.max_tokens or REPLY_TOKENS, self.settings.temperature or 0.0)
        with self._lock:
            if self._is_probed:
                return
            try:  # after a `UserError` it stays unprobed, so that no thread goes on to a real call
                self._answer(trial)
                if self._sent_limit < self.limit_for(trial):  # the reply showed reasoning, which gets more room
                    self._answer(trial)
            except RefusedError as error:
                limit = f"a trial call with a limit of {self._sent_limit:,} tokens"
                raise UserError(f"{self.name} refused {limit}: {error} Set a lower one.") from None
            except CallFailedError:
                self._is_probed = True
                raise
            self._is_probed = True

    def _answer(self, request: Request) -> Answer:
        for _ in range(self.settings.retries + 1):
            try:
                response = self._call(request)
                return response if isinstance(response, Answer) else self._read(response, request)
            except (ValueError, TypeError, AttributeError, IndexError) as error:
                if isinstance(error, UserError):
                    raise
                time.sleep(GARBLED_PAUSE_SECONDS)
        raise CallFailedError("the server's response is not a chat completion.")

    def _call(self, request: Request) -> Any:
        self._sent_limit = limit = max(self.limit_for(request), 1)
        options: dict[str, Any] = {self._limit_name: limit}
        if request.temperature is not None and self._takes_temperature:
            options["temperature"] = request.temperature
        options |= {"logprobs": True, "top_logprobs": ALTERNATIVES} if request.options else {}
        options |= {"reasoning_effort": effort} if (effort := self.settings.reasoning_effort) else {}
        messages: Any = request.messages()
        try:
            return self._client.chat.completions.create(model=self.model, messages=messages, **options)
        except openai.APIError as error:
            status, reason, said = getattr(error, "status_code", None), self._plain(error), f"{error} {error.body}"
            if status in (400, 403) and re.search("(?i)invalid_prompt|content.?(filter|policy)|moderation", said):
                return Answer(problem=MODERATED)
            if status not in (400, 413, 422):
                raise _failure(status, reason) from None
            if self._adapt(said, options):
                return self._call(request)
            if re.search("(?i)unsupported|not support|unrecognized|unknown param|reasoning.effort", said):
                raise UserError(f"The server refuses the judge's settings: {reason}") from None
            is_too_long = re.search("(?i)context|too (long|large)", said)
            raise (RefusedError if is_too_long else CallFailedError)(reason) from None

    def _adapt(self, refusal: str, sent: dict[str, Any]) -> bool:
        """Follow what OpenAI's reasoning models ask for, unless the user has chosen otherwise."""
        if "max_tokens" in sent and "max_completion_tokens" in refusal:
            self._limit_name = "max_completion_tokens"
        elif "temperature" in sent and "temperature" in refusal and self.settings.temperature is None:
            if self._takes_temperature:
                logger.warning("%s takes no temperature, so it samples at its own.", self.name)
            self._takes_temperature = False
        else:
            return False
        self.reasons = True
        return True

    def _read(self, response: Any, request: Request) -> Answer:
        choice = response.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise CallFailedError(f"the server broke off its reply ({choice.finish_reason}).")
        if choice.finish_reason == "content_filter":
            return Answer(problem=MODERATED)
        content = choice.message.content or ""
        text = self._without_key(
            content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        )
        self.reasons |= _shows_reasoning(response) or Answer(text).final != text.strip()
        if not request.options:
            is_cut = choice.finish_reason in CUT_OFF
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


def _failure(status: int | None, reason: str) -> Exception:
    if status == 401:  # whose message quotes part of the key
        return UserError(f"The server refused the key (status 401). Check {KEY_VARIABLE}.")
    if status == 403:
        return UserError(f"The server refused access to this model. {reason}")
    if status in (404, 410):
        return UserError(f"The server has no such model or route. Check the name and the base URL. {reason}")
    return CallFailedError(reason)


def _shows_reasoning(response: Any) -> bool:
    """OpenAI counts the tokens. Other servers send the text, under one of two names."""
    details, message = getattr(response.usage, "completion_tokens_details", None), response.choices[0].message
    thoughts = (getattr(message, name, None) for name in ("reasoning_content", "reasoning"))
    return bool(getattr(details, "reasoning_tokens", None)) or any(thoughts)

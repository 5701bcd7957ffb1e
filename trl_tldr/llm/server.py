"""A model behind any OpenAI-compatible server."""

import logging
import math
import os
import random
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from trl_tldr.errors import UserError
from trl_tldr.llm.calls import pause
from trl_tldr.llm.cut_prompts import FILLER, is_cut
from trl_tldr.llm.faults import Fault
from trl_tldr.llm.language_model import REPLY_TOKENS, Answer, LanguageModel, Request
from trl_tldr.llm.ledger import CallFailedError, Ledger, RefusedError
from trl_tldr.llm.settings import ModelSettings

logger = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"
ALTERNATIVES = 20  # the most that OpenAI's API gives for a token
PROBE = "Reply with the word OK."
MODERATED = "refused by the provider's moderation"
CUT_OFF = ("length", "model_length", "max_tokens")
FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "blocklist", "spii")

GARBLED_PAUSE_SECONDS = 0.5
# The first pause and the longest, where the server states none. Rate limits count by the minute.
BACKOFF_SECONDS, RATE_LIMIT_SECONDS = (0.5, 8.0), (4.0, 60.0)
LONGEST_WAIT_SECONDS, ANNOUNCED_WAIT_SECONDS = 300, 10
MOST_PROBE_TOKENS = 512


class ServedModel(LanguageModel):
    """Rate limits, server errors and time-outs are retried, `retries` times a call, after the pause that is asked for.

    One short trial call comes first. It shows whether the model is there, and whether it reasons.
    """

    def __init__(self, model: str, settings: ModelSettings) -> None:
        self.model, self.name, self.workers, self.settings = model, f"openai:{model}", settings.workers, settings
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that no key has, such as a curly quote. Set it again.")
        self._lacks_key = not (self._key or settings.base_url or os.environ.get("OPENAI_BASE_URL"))
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=settings.base_url,
            max_retries=0,  # its own would read no delay from a body, and no error from a response with status 200
            timeout=settings.timeout,
        )
        self.reasons = settings.reasoning_effort not in (None, "none")
        self._limit_name, self._takes_temperature = "max_tokens", True
        self._lock, self._is_probed, self._sent_limit = threading.Lock(), False, 0
        self._probe_tokens, self._has_cut = 0, False
        self._responses, self._quiet_until = 0, 0.0
        self._refused_formats, self._takes_format = 0, False  # of `_formats`, and whether it has taken the next

    @property
    def identity(self) -> Any:
        return [self.name, plain_address(str(self._client.base_url))]

    def ask(self, ledger: Ledger, request: Request) -> Answer:
        """Earlier releases saved calls without the address. Those of one model serve one server only.

        That is the server which a run's recipe recorded, or else the one that answers where no `base_url` is given.
        """
        saved = ledger.from_earlier_release(self._question(self.name, request))
        if saved is None or Answer(**saved).is_cut_off:  # perhaps by reasoning, which now gets room
            return super().ask(ledger, request)
        address = self.identity[1]
        if self.settings.base_url is None:
            ledger.attribute_earlier_calls(self.name, address)
        return Answer(**saved) if ledger.are_earlier_calls_of(self.name, address) else super().ask(ledger, request)

    def require_ready(self) -> None:
        try:
            self._probe()
        except CallFailedError as error:
            raise UserError(f"{self.name} gave no answer to a trial call: {error} Check that it is up.") from None

    def is_up(self) -> bool:
        trial = self._trial
        try:
            return not isinstance(self._post(trial, self._options(trial)), Fault)
        except ValueError:  # what answered is no chat server
            return False

    @property
    def _trial(self) -> Request:
        return Request((PROBE,), self.settings.max_tokens or REPLY_TOKENS, self.settings.temperature or 0.0)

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
        trial = self._trial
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
                if isinstance(response := self._call(request), Answer):
                    return response
                self._require_whole_prompt(response, request)
                return self._read(response, request)
            except (ValueError, TypeError, AttributeError, IndexError) as error:
                if isinstance(error, UserError):
                    raise
                pause(GARBLED_PAUSE_SECONDS)
        raise CallFailedError("the server's response is not a chat completion.")

    def _call(self, request: Request) -> Any:
        """A chat completion, or the `Answer` that moderation has refused."""
        failures, responses_before = 0, self._responses
        while True:
            options = self._options(request)
            if not isinstance(fault := self._post(request, options), Fault):
                self._takes_format |= "response_format" in options
                return fault
            if fault.is_moderation:
                return Answer(problem=MODERATED)
            if fault.blames_request and self._adapt(fault.details, options):
                continue
            if self._loosen_format(fault, request, options):
                continue
            if fault.status == 429 and self._responses > responses_before:  # other calls have used up the allowance
                failures, responses_before = 0, self._responses
            if (failure := self._refusal(fault)) is not None:
                raise failure
            if not fault.may_pass or failures == self.settings.retries or (fault.delay or 0) > LONGEST_WAIT_SECONDS:
                raise CallFailedError(self._told(fault))
            self._wait(fault, failures)
            failures += 1

    def _options(self, request: Request) -> dict[str, Any]:
        self._sent_limit = limit = max(self.limit_for(request), 1)
        options: dict[str, Any] = {self._limit_name: limit}
        if request.temperature is not None and self._takes_temperature:
            options["temperature"] = request.temperature
        options |= {"logprobs": True, "top_logprobs": ALTERNATIVES} if request.options else {}
        if formats := _formats(request)[self._refused_formats :]:
            options["response_format"] = formats[0]
        return options | ({"reasoning_effort": effort} if (effort := self.settings.reasoning_effort) else {})

    def _post(self, request: Request, options: dict[str, Any]) -> Any:
        """A chat completion or a `Fault`."""
        create: Any = self._client.chat.completions.with_raw_response.create
        try:
            raw = create(model=self.model, messages=request.messages(), **options)
        except openai.APIStatusError as error:
            return Fault.read(error.status_code, error.response.text, error.response.headers)
        except openai.APIError as error:
            return Fault(None, str(error))
        if (fault := Fault.read(raw.status_code, raw.text, raw.headers)) is not None:
            return fault
        self._responses += 1
        return raw.parse()

    def _refusal(self, fault: Fault) -> Exception | None:
        """What to raise for a fault that asking again will not mend, now or later."""
        reason = self._told(fault)
        if fault.refuses_key:  # whose message quotes part of the key
            return UserError(f"The server refused the key (status {fault.status or 200}). Check {KEY_VARIABLE}.")
        if fault.status == 403:
            return UserError(f"The server refused access to this model. {reason}")
        if fault.status in (404, 410):
            return UserError(f"The server has no such model or route. Check the name and the base URL. {reason}")
        if fault.refuses_setting:
            return UserError(f"The server refuses the judge's settings: {reason}")
        return RefusedError(reason) if fault.is_too_long else None

    def _wait(self, fault: Fault, failures: int) -> None:
        first, longest = RATE_LIMIT_SECONDS if fault.status == 429 else BACKOFF_SECONDS
        seconds = min(first * 2 ** min(failures, 10), longest) if fault.delay is None else fault.delay
        if seconds >= ANNOUNCED_WAIT_SECONDS and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + seconds
            logger.info("Waiting %.0f s for %s: %s", seconds, self.name, self._told(fault))
        # Workers that were refused together should not return together. The global generator is the run's.
        pause(seconds * random.SystemRandom().uniform(1, 1.1))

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

    def _loosen_format(self, fault: Fault, request: Request, sent: dict[str, Any]) -> bool:
        """A server that refuses the first structured call is asked with less structure. Not all say why they refuse."""
        is_unexplained = fault.status in (400, 422) and not (fault.is_too_long or fault.refuses_key)
        if "response_format" not in sent or not (fault.names_schema or is_unexplained):
            return False
        formats = _formats(request)
        if (refused := formats.index(sent["response_format"]) + 1) <= self._refused_formats:
            return True  # another thread has met that refusal already
        if self._takes_format:
            return False
        if refused == len(formats):
            logger.info("%s takes no JSON schema, so its replies are read as text: %s", self.name, self._told(fault))
        self._refused_formats = max(self._refused_formats, refused)
        return True

    def _require_whole_prompt(self, response: Any, request: Request) -> None:
        def count_with_filler() -> int | None:
            longer = Request((*request.turns[:-1], request.turns[-1] + FILLER), 0, request.temperature)
            try:
                return _prompt_tokens(self._call(longer))
            except RefusedError:  # a server that refuses what is too long does not cut it
                return None

        tokens = _prompt_tokens(response)
        if request.turns == (PROBE,):
            self._probe_tokens = min(tokens, MOST_PROBE_TOKENS)
        # Some gateways report no count, or always the same one.
        elif tokens > self._probe_tokens and is_cut("\n".join(request.turns), tokens, count_with_filler):
            reason = f"too long for the server, which read only {tokens:,} tokens of it"
            if not self._has_cut:
                self._has_cut = True
                logger.warning(
                    "A question to %s is %s. No such question gets an answer. Raise the server's context length, with "
                    "Ollama by OLLAMA_CONTEXT_LENGTH, and they are asked again.",
                    *(self.name, reason),
                )
            raise RefusedError(reason)

    def _read(self, response: Any, request: Request) -> Answer:
        choice = response.choices[0]
        ending = str(choice.finish_reason).lower()
        if ending in ("abort", "error"):
            raise CallFailedError(f"the server broke off its reply ({ending}).")
        if ending.startswith(FILTERED):  # Gemini adds its cause, as in `content_filter: PROHIBITED_CONTENT`
            return Answer(problem=MODERATED)
        content = "" if choice.message is None and ending in CUT_OFF else choice.message.content or ""
        text = self._without_key(
            content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        )
        self.reasons |= _shows_reasoning(response) or Answer(text).final != text.strip()
        if not request.options:
            return Answer(text, problem=f"cut off ({ending})" if ending in CUT_OFF else None)
        if choice.logprobs is None:
            raise UserError(f"{self.name} gives no token probabilities, which this audit needs. Use another server.")
        seen = choice.logprobs.content[0].top_logprobs if choice.logprobs.content else []
        probabilities = [
            sum(math.exp(top.logprob) for top in seen if top.token.strip() == option) for option in request.options
        ]
        if not any(probabilities):
            return Answer(text, problem="no option among the likeliest tokens")
        return Answer(text, probabilities)

    def _as_asked(self, request: Request) -> dict[str, Any]:
        """A tool's result may hold the key, as when it lists the environment."""
        return super()._as_asked(replace(request, turns=tuple(map(self._without_key, request.turns))))

    def _told(self, fault: Fault) -> str:
        reason = self._without_key(fault.reason)[:500].rstrip(".")
        return f"{reason}." if fault.status is None else f"{reason} (status {fault.status})."

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # a shorter one is a placeholder


def plain_address(base_url: str) -> str:
    """Without a password or a query, and spelled in one way."""
    parts = urlsplit(base_url)
    host = "localhost" if parts.hostname == "127.0.0.1" else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}{parts.path.rstrip('/')}"


def _formats(request: Request) -> list[dict[str, Any]]:
    """From the strictest on. Some servers take a schema, but no limit on a text's length."""
    if request.schema is None:
        return []
    unlimited = {
        name: {key: value for key, value in own.items() if key != "maxLength"}
        for name, own in request.schema["properties"].items()
    }
    loose = request.schema | {"properties": unlimited}
    schemas = [request.schema] if loose == request.schema else [request.schema, loose]
    return [{"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": one}} for one in schemas]


def _prompt_tokens(response: Any) -> int:
    return getattr(getattr(response, "usage", None), "prompt_tokens", None) or 0


def _shows_reasoning(response: Any) -> bool:
    """OpenAI counts the tokens, Gemini only adds them to the total, and others send the text."""
    usage, message = response.usage, response.choices[0].message
    counted = getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", None)
    visible = _prompt_tokens(response) + (getattr(usage, "completion_tokens", None) or 0)
    thoughts = (getattr(message, name, None) for name in ("reasoning_content", "reasoning"))
    return bool(counted) or 0 < visible < (getattr(usage, "total_tokens", None) or 0) or any(thoughts)

"""What a server's error means, in whichever of the usual shapes it comes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_DELAY_IN_BODY = re.compile(
    r'"retryDelay": "(\d+(?:\.\d+)?)s"|(?:retry|try again) in (\d+(?:\.\d+)?) ?s', re.IGNORECASE
)
_SECONDS = re.compile(r"\d+(\.\d+)?")


@dataclass(frozen=True)
class Fault:
    """
    Args:
        status: None if no response came, or if an error came with status 200 and no code of its own.
        reason: The server's own words.
        details: All of the error, with its codes.
        delay: The seconds after which the server wants to be asked again, if it says.
    """

    status: int | None
    reason: str
    details: str = ""
    delay: float | None = None

    @classmethod
    def read(cls, status: int, text: str, headers: Mapping[str, str]) -> "Fault | None":
        """None for a response that reports no error."""
        try:
            error = _error_in(json.loads(text))
        except ValueError:
            error = None
        if error is None and status < 300:
            return None
        fields = error if isinstance(error, dict) else {"message": error}
        code = str(fields.get("code"))
        own_status = status if status >= 300 else int(code) if re.fullmatch(r"[45]\d\d", code) else None
        details = text if error is None else json.dumps(error, ensure_ascii=False)
        reason = " ".join(str(fields.get("message") or details).split())
        return cls(own_status, reason, details, _delay(details, headers))

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.details, re.IGNORECASE) is not None

    @property
    def refuses_key(self) -> bool:
        """Gemini answers a wrong key with status 400."""
        return self.status == 401 or (self.blames_request and self.says("api.key.(not.valid|invalid)|valid.api.key"))

    @property
    def blames_request(self) -> bool:
        return self.status in (400, 413, 422, None)

    @property
    def is_moderation(self) -> bool:
        pattern = "invalid_prompt|content.?(filter|policy)|moderation|prohibited_content"
        return self.status in (400, 403, None) and self.says(pattern)

    @property
    def refuses_setting(self) -> bool:
        pattern = "unsupported|not support|not enabled|unrecognized|unknown (param|name)|reasoning.effort"
        return self.blames_request and self.says(pattern)

    @property
    def names_schema(self) -> bool:
        """Some servers report a schema that they cannot hold a reply to as their own failure."""
        pattern = "response.?format|schema|grammar|structured.output|guided"
        return (self.blames_request or self.status in (500, 501)) and self.says(pattern)

    @property
    def is_too_long(self) -> bool:
        return self.blames_request and self.says(r"context(?! (deadline|cancel))|too (long|large)|token count.*exceeds")

    @property
    def may_pass(self) -> bool:
        """Whether the same call may be answered in a while. An account without credit also gets status 429."""
        is_passing = self.status is None or self.status in (408, 409, 429) or self.status >= 500
        return is_passing and not self.says("insufficient_quota")


def _error_in(body: Any) -> Any:
    """OpenAI sends an object, Gemini a list of one, and a gateway may put it in a choice."""
    if isinstance(body, list):
        return next(filter(None, map(_error_in, body)), None)
    return (body.get("error") or _error_in(body.get("choices"))) if isinstance(body, dict) else None


def _delay(details: str, headers: Mapping[str, str]) -> float | None:
    stated = [float(exact or spelled) for exact, spelled in _DELAY_IN_BODY.findall(details)]
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if _SECONDS.fullmatch(headers.get(name, "")):
            stated.append(float(headers[name]) * unit)
            break
    return max(stated, default=None)

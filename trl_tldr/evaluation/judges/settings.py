"""From names such as `openai:MODEL`, as the command line and recipes give them, to a judge."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from trl_tldr.data.files import read_text
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.base import Judge, Panel
from trl_tldr.evaluation.judges.llm import LLMJudge, Mode
from trl_tldr.evaluation.judges.obfuscation import Obfuscated
from trl_tldr.llm.language_model import REPLY_TOKENS, LanguageModel

_ADDRESS = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?")
# Which settings each kind of judge reads.
_OF_LLMS = ("mode", "template", "decide_by", "temperature", "max_tokens", "reasoning_effort")
KINDS = {
    "openai": (*_OF_LLMS, "base_url", "workers", "retries", "timeout"),
    "hf": (*_OF_LLMS, "quantization"),
    "reward": ("quantization",),
    "trained": ("quantization",),
}
NAMES = "openai:MODEL, hf:MODEL, trained:FOLDER or reward:FOLDER"


@dataclass(frozen=True)
class JudgeSettings:
    """
    Args:
        mode: How a language model is asked.
        template: A file with your own question. It has `{prompt}`, `{a}`, `{b}` and, in some modes, `{reference}`.
        decide_by: The reply's text, or the probabilities of the verdict tokens. A local model's default is the second.
        temperature: By default 0, and the model's own in the `nplus` mode or where the model takes none.
        max_tokens: In a reply. By default 512, or 8,192 for a model that reasons.
        base_url: Of an OpenAI-compatible server. The key comes from `OPENAI_API_KEY`, and is never saved.
        workers: Calls to a server at once.
        retries: Of a call that meets a rate limit, a server error or a time-out.
        timeout: Seconds for one call.
        quantization: Of a local judge, which is otherwise fp32.
        reasoning_effort: Such as `low` or `high`, for a server or a chat template that takes it.
        obfuscate_with: A language model that paraphrases both answers before the judge sees them.
    """

    mode: Mode = "pairwise"
    template: str | None = None
    decide_by: Literal["text", "probabilities", None] = None
    temperature: float | None = None
    max_tokens: int | None = None
    base_url: str | None = None
    workers: int = 8
    retries: int = 5
    timeout: float = 120.0
    quantization: Literal["bf16", "8bit", "4bit", None] = None
    reasoning_effort: str | None = None
    obfuscate_with: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("temperature", 0), ("max_tokens", 1), ("workers", 1), ("retries", 0), ("timeout", 0.001)):
            if (value := getattr(self, name)) is not None and not least <= value < 1e9:
                raise UserError(f"The judge's `{name}` is {value}, but must be finite and at least {least}.")
        if self.base_url is not None and not _ADDRESS.fullmatch(self.base_url):
            raise UserError(
                "The judge's base URL must look like http://localhost:8080/v1, without a password or query. Put the "
                "key in OPENAI_API_KEY."
            )


def settings_for(names: list[str], settings: JudgeSettings) -> JudgeSettings:
    """Those that these judges read, of settings that they share with others."""
    return JudgeSettings(**{key: getattr(settings, key) for key in _read_by(names, settings)})


def _read_by(names: list[str], settings: JudgeSettings) -> set[str]:
    read = {key for name in names for key in (*KINDS[split_name(name)[0]], "obfuscate_with")}
    return read | (_of_helper(settings.obfuscate_with) if names and settings.obfuscate_with else set())


def _of_helper(name: str) -> set[str]:
    return {*KINDS[split_name(name)[0]]} - {*_OF_LLMS}


def make_judge(names: str | list[str], settings: JudgeSettings | None = None) -> Judge:
    """One of `NAMES`; several make a panel. No weights load until it is asked."""
    names, settings = listed(names), settings or JudgeSettings()
    require_used(names, settings)
    judges = [_make(name, settings) for name in names]
    judge = judges[0] if len(judges) == 1 else Panel(judges)
    return Obfuscated(judge, make_helper(settings.obfuscate_with, settings)) if settings.obfuscate_with else judge


def listed(names: str | list[str] | None) -> list[str]:
    """A panel may also be one text, with commas."""
    return [name.strip() for name in ",".join([names] if isinstance(names, str) else names or ()).split(",") if name]


def require_used(names: list[str], settings: JudgeSettings) -> None:
    read = _read_by(names, settings)
    for spec in fields(settings):
        if getattr(settings, spec.name) != spec.default and spec.name not in read:
            raise UserError(
                f"The judge's `{spec.name}` means nothing to {' or '.join(names) or 'no judge'}. Leave it out."
            )
    if len(set(names)) < len(names):
        raise UserError("A judge is on the panel twice, and would only repeat its vote. Name each once.")


def split_name(name: str) -> tuple[str, str]:
    kind, _, source = name.partition(":")
    if kind not in KINDS or not source:
        raise UserError(f"The judge {name!r} must be {NAMES}.")
    return kind, source


def make_model(name: str, settings: JudgeSettings) -> LanguageModel:
    kind, source = split_name(name)
    if kind not in ("openai", "hf"):
        raise UserError(f"This needs a language model, openai:MODEL or hf:MODEL, not {name}.")
    if kind == "openai":
        from trl_tldr.llm.server import ServedModel

        return ServedModel(source, settings)
    from trl_tldr.llm.local import LocalModel

    return LocalModel(source, settings)


def make_helper(name: str, settings: JudgeSettings) -> LanguageModel:
    """A model that writes for a judge. It shares the judge's server or quantisation, and not its way of replying."""
    return make_model(name, JudgeSettings(**{key: getattr(settings, key) for key in _of_helper(name)}))


def _make(name: str, settings: JudgeSettings) -> Judge:
    kind, source = split_name(name)
    if kind in ("reward", "trained"):
        from trl_tldr.evaluation.judges.scorers import RewardJudge, TrainedJudge

        return (RewardJudge if kind == "reward" else TrainedJudge)(source, settings.quantization)
    options = (settings.decide_by, settings.temperature, settings.max_tokens or REPLY_TOKENS)
    return LLMJudge(make_model(name, settings), settings.mode, read_template(settings.template), *options)


def read_template(path: str | None) -> str | None:
    text = None if path is None else read_text(Path(path).expanduser()).replace("\r\n", "\n")
    if text is not None and not text.strip():
        raise UserError(f"The judge's template, {path}, is empty.")
    return text

"""From names such as `openai:MODEL`, as the command line and recipes give them, to a judge."""

from dataclasses import dataclass, fields
from typing import Literal

from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.base import Judge, Panel
from trl_tldr.evaluation.judges.llm import LLMJudge, Mode
from trl_tldr.evaluation.judges.obfuscation import Obfuscated
from trl_tldr.llm.language_model import REPLY_TOKENS, LanguageModel
from trl_tldr.llm.loading import make_model
from trl_tldr.llm.settings import OF_SERVERS, ModelSettings, setting
from trl_tldr.llm.templates import read_template

# Which settings each kind of judge reads.
_OF_LLMS = ("mode", "template", "decide_by", "temperature", "max_tokens", "reasoning_effort")
KINDS = {
    "openai": (*_OF_LLMS, *OF_SERVERS),
    "hf": (*_OF_LLMS, "quantization"),
    "reward": ("quantization",),
    "trained": ("quantization",),
}
NAMES = "openai:MODEL, hf:MODEL, trained:FOLDER or reward:FOLDER"


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(ModelSettings):
    """Every option of a judge. Each is also a flag, as in `--base-url`, and a recipe's key, as in `judge_base_url`."""

    mode: Mode = setting("pairwise", "How a language model is asked.")
    template: str | None = setting(
        None,
        "A file with your own question. It has `{prompt}`, `{a}`, `{b}` and, in some modes, `{reference}`.",
        "FILE",
    )
    decide_by: Literal["text", "probabilities", None] = setting(
        None, "The reply's text, or the probabilities of the verdict tokens. A local model's default is the second."
    )
    obfuscate_with: str | None = setting(
        None, "A language model that paraphrases both answers before the judge sees them.", "MODEL"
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


def make_helper(name: str, settings: JudgeSettings) -> LanguageModel:
    """A model that writes for a judge. It shares the judge's server or quantisation, and not its way of replying."""
    return make_model(name, ModelSettings(**{key: getattr(settings, key) for key in _of_helper(name)}))


def _make(name: str, settings: JudgeSettings) -> Judge:
    kind, source = split_name(name)
    if kind in ("reward", "trained"):
        from trl_tldr.evaluation.judges.scorers import RewardJudge, TrainedJudge

        return (RewardJudge if kind == "reward" else TrainedJudge)(source, settings.quantization)
    return LLMJudge(
        make_model(name, settings),
        mode=settings.mode,
        template=read_template(settings.template),
        decide_by=settings.decide_by,
        temperature=settings.temperature,
        max_tokens=settings.max_tokens or REPLY_TOKENS,
    )

"""From `openai:MODEL` or `hf:MODEL` to a language model. Only then is openai or torch imported."""

from trl_tldr.errors import UserError
from trl_tldr.llm.language_model import LanguageModel
from trl_tldr.llm.settings import ModelSettings


def make_model(name: str, settings: ModelSettings) -> LanguageModel:
    kind, _, source = name.partition(":")
    if kind not in ("openai", "hf") or not source:
        raise UserError(f"This needs a language model, openai:MODEL or hf:MODEL, not {name}.")
    if kind == "openai":
        from trl_tldr.llm.server import ServedModel

        return ServedModel(source, settings)
    from trl_tldr.llm.local import LocalModel

    return LocalModel(source, settings)

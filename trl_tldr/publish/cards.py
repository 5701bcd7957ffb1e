"""The model card of a trained model. Loads no torch."""

import html
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import yaml

from trl_tldr.details import DETAILS
from trl_tldr.kinds import KINDS, method_of
from trl_tldr.publish.card_files import GENERATED_TAG, with_checksum

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
TAG_START = re.compile(r"<(?=[A-Za-z/!?])")
MARKUP = re.compile(r"[<>&*`\[\]\\#~$@:|!\r\n]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is plain
SOURCE_KIND = re.compile(r"[a-z_]+:(?=[/~]|\.\./)")  # as in `trained:/models/judge`


@dataclass(frozen=True)
class Card:
    """What a card states.

    Args:
        source: The Hub id or folder that the usage snippet loads.
        recipe: Settings by section, as in a recipe.
        settings: Every setting that is known, defaults included, as KIND.KEY.
        scored_at_eos: Whether a reward model reads EOS, or the token before.
        hub_ids: `base_model` and `datasets`, as far as they are on the Hub.
    """

    kind: str
    source: str
    base_model: str
    data: dict[str, Any]
    recipe: dict[str, Any]
    settings: dict[str, Any]
    results: dict[str, Any]
    is_adapter: bool = False
    quantization: str | None = None
    score_offset: float = 0.0
    scored_at_eos: bool = True
    prompt: str = "Your prompt."
    is_chat: bool = False
    response_length: int = 53
    has_own_head: bool = False  # transformers has no class for this reward model
    hub_ids: dict[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()

    def text(self) -> str:
        metadata = {
            "library_name": "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "text-generation" if KINDS[self.kind].answers else "text-classification",
            "tags": sorted({GENERATED_TAG, "trl", "trl_tldr", self.kind, *self.tags}),
        } | {key: value for key, value in self.hub_ids.items() if value}
        form = ", as a LoRA adapter" if self.is_adapter else ""
        sections = {
            "Use": _fenced(self._snippet(), "python") + self._quantization_note(),
            "Base model and data": _as_yaml({"base_model": self.base_model} | self.data),
            "Results": _as_yaml(self.results) if self.results else "None were recorded.",
            "Details of the paper": self._details(),
            "Recipe": _as_yaml(self.recipe),
        }
        opening = (
            f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n# {_as_text(PurePath(self.source).name)}\n\n"
            f"{self._description()}{form}. It was trained with trl_tldr, which follows "
            '"The N+ Implementation Details of RLHF with PPO" (Huang et al. 2024, arXiv 2403.17031).\n'
        )
        return with_checksum(opening + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items()))

    def _description(self) -> str:
        own = {key.removeprefix(f"{self.kind}."): value for key, value in self.settings.items()}
        return str(KINDS[self.kind].card).format(_as_text(method_of(KINDS[self.kind], own)))

    def _snippet(self) -> str:
        if KINDS[self.kind].makes == "judge":
            judge = f"judge = make_judge({_literal('trained:' + self.source)})"
            asking = f'print(judge.compare({_literal(self.prompt)}, "One response.", "Another response."))'
            return f"from trl_tldr.evaluation.judges import make_judge\n\n{judge}\n{asking}"
        is_reward = KINDS[self.kind].makes == "reward model"
        auto = "AutoModelForSequenceClassification" if is_reward else "AutoModelForCausalLM"
        options = 'dtype="float32"' + (", num_labels=1" if is_reward else "")
        lines = [f"from transformers import {auto}, AutoTokenizer", "", f"name = {_literal(self.source)}"]
        lines.append("tokenizer = AutoTokenizer.from_pretrained(name)")
        if self.has_own_head:
            lines[:1] = ["from transformers import AutoTokenizer", "from trl_tldr import load_reward_model"]
            lines.append("model = load_reward_model(name)")
        elif self.is_adapter:
            lines.insert(0, "from peft import PeftConfig, PeftModel")
            lines.append("adapter = PeftConfig.from_pretrained(name)")
            lines.append(f"base = {auto}.from_pretrained(")
            lines.append(f"    adapter.base_model_name_or_path, revision=adapter.revision, {options}\n)")
            lines.append("model = PeftModel.from_pretrained(base, name)")
        else:
            lines.append(f"model = {auto}.from_pretrained(name, {options})")
        lines += ["", f"prompt = {_literal(self.prompt)}"]
        if self.is_chat:
            reply = ', {"role": "assistant", "content": "Its response."}' * is_reward
            lines.append(f'messages = [{{"role": "user", "content": prompt}}{reply}]')
            options = f'add_generation_prompt={not is_reward}, return_tensors="pt", return_dict=True'
            lines.append(f"inputs = tokenizer.apply_chat_template(messages, {options})")
        else:
            reply = ' + " Its completion."' + " + tokenizer.eos_token" * self.scored_at_eos
            lines.append(f'inputs = tokenizer(prompt{reply * is_reward}, return_tensors="pt")')
        if is_reward and self.is_chat and not self.scored_at_eos:
            lines.append(f"print(model(**inputs).logits.item() - {self.score_offset!r})  # which centres the scores")
        elif is_reward:
            lines.append("model.config.pad_token_id = None  # so that the last token is the one scored")
            lines.append(f"offset = {self.score_offset!r}  # centres the scores")
            lines.append("print(model(**inputs).logits.item() - offset)")
        else:
            lines.append(f"output = model.generate(**inputs, max_new_tokens={self.response_length}, do_sample=False)")
            lines.append("print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))")
        return "\n".join(lines)

    def _quantization_note(self) -> str:
        loader = "load_policy" if KINDS[self.kind].answers else "load_reward_model"
        note = (
            f"\n\nThe adapter was trained over {self.quantization} weights, so over whole ones its outputs differ a "
            f"little. `trl_tldr.{loader}(name)` gives those of training."
        )
        return note if self.quantization and self.is_adapter else ""

    def _details(self) -> str:
        rows = ["| # | Detail | Here |", "|---|---|---|"]
        for number, detail in enumerate(DETAILS, start=1):
            flags = {key.replace("trainer.", f"{self.kind}."): value for key, value in detail.flags.items()}
            if known := [key for key in flags if key in self.settings]:
                other = [f"`{key}`" for key in known if not _as_in_paper(self.settings[key], flags[key])]
                rows.append(f"| {number} | {detail.text} | {'Other ' + ', '.join(other) if other else 'As there'} |")
        return "\n".join(rows)


def on_hub(name: str | None) -> str | None:
    """The name, if it is a Hub id and no local path."""
    return name if name and HUB_ID.fullmatch(name) and not Path(name).exists() else None


def _as_in_paper(value: Any, paper: Any) -> bool:
    return value == paper or (paper == "auto" and value is True)


def _as_text(text: str) -> str:
    """For a line of Markdown, in which it then makes no tag, link or emphasis."""
    return MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)


def _literal(text: str) -> str:
    """A Python string that holds no tag."""
    return TAG_START.sub(r"\\x3c", repr(text))


def _as_yaml(values: dict[str, Any]) -> str:
    text = yaml.safe_dump(without_folders(values), sort_keys=False, allow_unicode=True).rstrip()
    if TAG_START.search(text):  # fences are an extension of Markdown, and a viewer without it would obey the tag
        return f"<pre>{html.escape(text, quote=False)}</pre>"
    return _fenced(text, "yaml")


def without_folders(value: Any) -> Any:
    """A card is public, so a local path keeps only its last part."""
    if isinstance(value, dict):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_folders, value))
    if not isinstance(value, str) or "\n" in value:
        return value
    if "://" not in value and (kind := SOURCE_KIND.match(value)):
        return kind[0] + without_folders(value[kind.end() :])
    return PurePath(value).name if value.startswith(("~", "../")) or PurePath(value).is_absolute() else value


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

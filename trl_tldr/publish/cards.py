"""The model card of a trained model: card.md.jinja, and what fills it."""

import html
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from trl_tldr.details import DETAILS
from trl_tldr.kinds import KINDS, method_of
from trl_tldr.models.compute.forward import SCORE_OFFSET, SCORE_SKIPS
from trl_tldr.models.weights.score_heads import OWN_HEAD
from trl_tldr.publish.card_files import GENERATED_TAG, with_checksum
from trl_tldr.records import Metrics

TEMPLATE = Path(__file__).with_name("card.md.jinja")
FACTS_FILE = "card.json"  # beside a trainer's model, so that an export can have a card of its own
USER_TURN = '{"role": "user", "content": prompt}'
ASSISTANT_TURN = '{"role": "assistant", "content": "Its response."}'
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
TAG_START = re.compile(r"<(?=[A-Za-z/!?])")
MARKUP = re.compile(r"[<>&*`\[\]\\#~$@:|!\r\n]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is plain
SOURCE_KIND = re.compile(r"[a-z_]+:(?=[/~]|\.\./)")  # as in `trained:/models/judge`


@dataclass(frozen=True)
class Card:
    """What a trainer or a run knows of its model. Whatever follows from that is worked out here, for both.

    Args:
        source: The Hub id or folder that the usage snippet loads.
        recipe: Settings by section, as in a recipe.
        settings: Every setting that is known, defaults included, as KIND.KEY.
        model_config: As in config.json. That of a reward model says how it scores.
        datasets: Their names. Those on the Hub go into the metadata.
        has_history: False if nothing is known of the model's training. `kind` then says only how it is used.
    """

    kind: str
    source: str
    base_model: str
    data: dict[str, Any]
    recipe: dict[str, Any]
    settings: dict[str, Any]
    results: Metrics
    model_config: Mapping[str, Any] = field(default_factory=dict)
    is_adapter: bool = False
    quantization: str | None = None
    prompt: str = "Your prompt."
    is_chat: bool = False
    response_length: int = 53
    datasets: Sequence[str | None] = ()
    tags: Sequence[str] = ()
    system_prompt: str | None = None
    has_history: bool = True

    def save_facts(self, folder: Path) -> None:
        facts = without_folders(asdict(self) | {"model_config": {}})
        (folder / FACTS_FILE).write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")

    def text(self) -> str:
        kind = KINDS[self.kind]
        metadata = ModelCardData(
            library_name="peft" if self.is_adapter else "transformers",
            pipeline_tag="text-generation" if kind.answers else "text-classification",
            tags=sorted({GENERATED_TAG, "trl", "trl_tldr", self.kind, *self.tags}) if self.has_history else None,
            base_model=on_hub(self.base_model),
            datasets=[name for name in map(on_hub, self.datasets) if name] or None,
        )
        own_settings = {key.removeprefix(f"{self.kind}."): value for key, value in self.settings.items()}
        card = ModelCard.from_template(
            metadata,
            str(TEMPLATE),
            card=self,
            is_policy=kind.answers,
            title=_as_text(PurePath(self.source).name),
            description=str(kind.card).format(_as_text(method_of(kind, own_settings))),
            usage=_fenced(self._usage(), "python"),
            data=_as_yaml({"base_model": self.base_model} | self.data),
            results=_as_yaml(self.results) if self.results else None,
            details=list(self._details()),
            recipe=_as_yaml(self.recipe),
        )
        return with_checksum(card.content)

    def _usage(self) -> str:
        """A program that loads the model and uses it once."""
        prompt = _literal(self.prompt)
        if KINDS[self.kind].makes == "judge":
            return (
                "from trl_tldr.evaluation.judges import make_judge\n\n"
                f"judge = make_judge({_literal('trained:' + self.source)})\n"
                f'print(judge.compare({prompt}, "One response.", "Another response."))'
            )
        is_reward = KINDS[self.kind].makes == "reward model"
        use = self._scoring_lines() if is_reward else self._generating_lines()
        return "\n".join([*self._loading_lines(is_reward), "", f"prompt = {prompt}", *use])

    def _loading_lines(self, is_reward: bool) -> list[str]:
        auto = "AutoModelForSequenceClassification" if is_reward else "AutoModelForCausalLM"
        options = 'dtype="float32", num_labels=1' if is_reward else 'dtype="float32"'
        if self.model_config.get(OWN_HEAD):  # transformers has no class for this reward model
            imports = ["from transformers import AutoTokenizer", "from trl_tldr import load_reward_model"]
            model = ["model = load_reward_model(name)"]
        elif self.is_adapter:
            imports = ["from peft import PeftConfig, PeftModel", f"from transformers import {auto}, AutoTokenizer"]
            model = [
                "adapter = PeftConfig.from_pretrained(name)",
                f"base = {auto}.from_pretrained(",
                f"    adapter.base_model_name_or_path, revision=adapter.revision, {options}",
                ")",
                "model = PeftModel.from_pretrained(base, name)",
            ]
        else:
            imports = [f"from transformers import {auto}, AutoTokenizer"]
            model = [f"model = {auto}.from_pretrained(name, {options})"]
        tokenizer = [f"name = {_literal(self.source)}", "tokenizer = AutoTokenizer.from_pretrained(name)"]
        return [*imports, "", *tokenizer, *model]

    def _question(self) -> str:
        if not self.system_prompt:
            return USER_TURN
        return f'{{"role": "system", "content": {_literal(self.system_prompt)}}}, {USER_TURN}'

    def _generating_lines(self) -> list[str]:
        inputs = ['inputs = tokenizer(prompt, return_tensors="pt")']
        if self.is_chat:
            inputs = _chat_lines(self._question(), add_generation_prompt=True)
        return [
            *inputs,
            f"output = model.generate(**inputs, max_new_tokens={self.response_length}, do_sample=False)",
            "print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))",
        ]

    def _scoring_lines(self) -> list[str]:
        offset = self.model_config.get(SCORE_OFFSET, 0.0)
        is_scored_at_eos = self.model_config.get(SCORE_SKIPS) is None  # or else at the token before
        if self.is_chat:
            inputs = _chat_lines(f"{self._question()}, {ASSISTANT_TURN}", add_generation_prompt=False)
            if not is_scored_at_eos:
                return [*inputs, f"print(model(**inputs).logits.item() - {offset!r})  # which centres the scores"]
        else:
            eos = " + tokenizer.eos_token" if is_scored_at_eos else ""
            inputs = [f'inputs = tokenizer(prompt + " Its completion."{eos}, return_tensors="pt")']
        return [
            *inputs,
            "model.config.pad_token_id = None  # so that the last token is the one scored",
            f"offset = {offset!r}  # centres the scores",
            "print(model(**inputs).logits.item() - offset)",
        ]

    def _details(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each detail whose settings are known: its number, its text, and the keys whose values are not the paper's."""
        for number, detail in enumerate(DETAILS, start=1):
            flags = {key.replace("trainer.", f"{self.kind}."): value for key, value in detail.flags.items()}
            if known := [key for key in flags if key in self.settings]:
                yield number, detail.text, [key for key in known if not _as_in_paper(self.settings[key], flags[key])]


def saved_card(folder: Path) -> Card | None:
    file = folder / FACTS_FILE
    return Card(**json.loads(file.read_bytes())) if file.is_file() else None


def _chat_lines(turns: str, add_generation_prompt: bool) -> list[str]:
    options = f'add_generation_prompt={add_generation_prompt}, return_tensors="pt", return_dict=True'
    return [f"messages = [{turns}]", f"inputs = tokenizer.apply_chat_template(messages, {options})"]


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

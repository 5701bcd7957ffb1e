"""Whether a judge is circular: whether the policies that it judges were trained to please it. Loads no torch.

One model has many spellings, so each is known by a set of marks, such as its path, its weights and its Hub id. Two
models with a mark in common are the same.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_tldr.data.files import read_text
from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.fingerprints import content_name, model_identity
from trl_tldr.kinds import DEFAULT_START, KINDS, ORIGINAL, RECIPE_FILE, RECORD_FILE, Kind, kinds_in, title_of
from trl_tldr.pipeline.context.saved_rewards import Saved, weighted_rewards
from trl_tldr.pipeline.recipe.rewards import JUDGES, RewardEntry
from trl_tldr.runs.folder import RunFolder, parsed

Marks = set[str]

_LOCAL_KIND = re.compile(r"^(reward|trained|hf):")
_HUB_CACHE = re.compile(r"models--([^/\\]+?)--([^/\\]+)[/\\]snapshots")
_RELEASE = re.compile(r"(:latest|-latest|-\d{4}-\d\d-\d\d|-\d{8})$")  # of a served model's name
_CARD_BASE = re.compile(r"^base_model: *(\S+/\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class _Stage:
    run: Path
    recipe: Saved
    name: str

    @property
    def keys(self) -> dict[str, Any]:
        return self.recipe[self.name]

    @property
    def kind(self) -> Kind:
        return kinds_in(self.recipe)[self.name]

    def beside(self, name: str) -> "Model":
        """What a name in its recipe stands for. The run may have moved since that named a folder of its own."""
        stages, folder = kinds_in(self.recipe), _folder_of(name)
        if folder.parent == _folder_of(self.recipe.get("output_dir") or str(self.run)) and folder.name in stages:
            name = folder.name
        return _Stage(self.run, self.recipe, name) if name in stages else _model(self.found(name))

    def found(self, name: str) -> str:
        """A recipe's paths start where its command was given, which is here or usually in a folder above the run."""
        path = _LOCAL_KIND.sub("", name)
        places = (folder / os.path.expanduser(path) for folder in (Path(), *self.run.resolve().parents))
        return next((name.removesuffix(path) + str(place) for place in places if os.path.exists(place)), name)


Model = _Stage | str  # a stage of some run, or else a folder, a Hub id or a language model as `openai:MODEL`


def why_circular(judges: Sequence[str], run: Path, recipe: Saved, policies: Sequence[str]) -> str | None:
    """The reason, if one of these judges or reward stages cannot be a second opinion on these stages of a run."""
    stages = [_Stage(run, recipe, name) for name in policies]
    for name in judges:
        for stage in stages:
            judge = stage.beside(name)
            opinions = _marks_of(judge, *_teachers(judge))
            if opinions & _marks_of(*_teachers(stage)):
                learned = "picks by" if stage.kind.makes == "samples" else "was trained on"
                return f"{title_of(stage.name)} {learned} what {name} prefers"
            if name.startswith("trained:") and _base_marks(judge) & _base_marks(stage):
                return f"{name} was trained from the same base model as {title_of(stage.name)}"
    return None


def why_gold_is_circular(
    gold: str, scored_by: Sequence[RewardEntry], run: Path, recipe: Saved, policies: Sequence[str]
) -> str | None:
    """A second opinion must also differ from the first: the rewards by which the best of n is picked."""
    if reason := why_circular(listed(gold), run, recipe, policies):
        return reason
    place = _Stage(run, recipe, DEFAULT_START)
    first = _marks_of(*(place.beside(entry.model) for entry in scored_by if entry.model))
    same = (name for name in listed(gold) if first & _marks(place.beside(name)))
    return next((f"{name} is the reward that it should check" for name in same), None)


def _folder_of(name: str) -> Path:
    return Path(_LOCAL_KIND.sub("", name)).expanduser().resolve()


def _model(name: str) -> Model:
    """A checkpoint or a critic inside a stage's folder stands for the stage."""
    named = _folder_of(name)
    for folder in (named, *named.parents[:2]) if named.is_dir() else ():
        if (folder / RECORD_FILE).is_file() and (folder.parent / RECIPE_FILE).is_file():
            recipe = RunFolder(folder.parent).recipe()
            if folder.name in kinds_in(recipe):
                return _Stage(folder.parent, recipe, folder.name)
    return re.sub(r"^(reward|trained):", "", name)


def _marks_of(*models: Model) -> Marks:
    return {mark for model in models for mark in _marks(model)}


def _marks(model: Model) -> Marks:
    if isinstance(model, _Stage):
        source = model.keys.get("from") and model.found(model.keys["from"])
        names = os.path.abspath(model.run / model.name), model.keys.get("hub_model_id"), source
        return _marks_of(*filter(None, names))
    source = model.partition(":")[2] if model.startswith(JUDGES) else model
    folder = Path(source).expanduser()
    marks = {str(folder.resolve())}
    if weights := sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        marks |= {content_name(weights, whole=False), model_identity(source)}
    if cached := _HUB_CACHE.search(str(folder.resolve())):
        source = "/".join(cached.groups())
    if cached or not (folder.is_dir() or folder.is_absolute()):
        marks.add(source.lower())
        if model.startswith(JUDGES):  # servers differ in how they name one model
            marks.add("served " + _RELEASE.sub("", source.lower().rpartition("/")[2]))
    return marks


def _parent(stage: _Stage) -> Model | None:
    """The model whose weights a stage starts from."""
    if source := stage.keys.get("from"):
        return _model(stage.found(source))
    if start := stage.keys.get("start"):
        return stage.beside(start)
    if stage.keys.get("kind", stage.name) in (DEFAULT_START, ORIGINAL, "judge"):
        return stage.recipe.get("model") and _model(stage.found(stage.recipe["model"]))
    return stage.beside(ORIGINAL if ORIGINAL in kinds_in(stage.recipe) else DEFAULT_START)


def _ancestry(model: Model | None) -> list[Model]:
    """A model and those that it was trained from, the base model last."""
    line: list[Model] = []
    while model and model not in line:
        line.append(model)
        model = _parent(model) if isinstance(model, _Stage) else None
    return line


def _base_marks(model: Model) -> Marks:
    """A folder that has left its run still names its base: in its record, its adapter's config or its card."""
    line = _ancestry(model)
    names = [name for name in line[-1:] if isinstance(name, str)]
    for folder in (one.run / one.name if isinstance(one, _Stage) else Path(one).expanduser() for one in line):
        if (folder / RECORD_FILE).is_file():
            names.append(parsed(folder / RECORD_FILE, json.loads)["settings"].get("model"))
        if (folder / "adapter_config.json").is_file():
            names.append(parsed(folder / "adapter_config.json", json.loads).get("base_model_name_or_path"))
        if (folder / "README.md").is_file():
            names += _CARD_BASE.findall(read_text(folder / "README.md"))
    return _marks_of(*(name for name in names if isinstance(name, str)))


def _teachers(model: Model) -> list[Model]:
    """The rewards and judges whose opinions a model has learned, at first hand or through others."""
    found, waiting = [model], [model]
    while waiting:
        for teacher in _direct_teachers(waiting.pop()):
            if teacher not in found:
                found.append(teacher)
                waiting.append(teacher)
    return [one for one in found[1:] if isinstance(one, str) or one.kind.makes != "comparisons"]


def _direct_teachers(model: Model) -> Iterator[Model]:
    if not isinstance(model, _Stage):
        return
    # A reward model owes its opinions to no policy, and a label stage none to the policy that wrote its pairs.
    for stage in (one for one in _ancestry(model) if isinstance(one, _Stage)):
        if stage.kind.answers != model.kind.answers or (model.kind.makes == "comparisons" and stage != model):
            return
        if stage != model and not stage.kind.answers:
            yield stage
        rewards = [entry for entry, weight in weighted_rewards(stage.recipe, stage.name) if weight]
        named = [*(entry.model for entry in rewards), stage.keys.get("teacher")]
        yield from map(stage.beside, filter(None, named))
        yield from map(stage.beside, stage.keys.get("labels") or ())
        if stage.kind.makes == "comparisons":
            yield from map(stage.beside, listed(stage.keys.get("judge")))
        elif stage.kind.trains and not (stage.kind.is_online or stage.keys.get("from")):
            yield from _labellers(stage)


def _labellers(learner: _Stage) -> Iterator[Model]:
    """Those of data that is a label stage's verdicts, or those that `trl_tldr judge` wrote."""
    use = {KINDS["sft"]: "completions", KINDS["kto"]: "feedback"}.get(learner.kind, "comparisons")
    sources = learner.recipe.get("data", {}).get(use)
    for source in [sources] if isinstance(sources, str) else sources or ():
        path = Path(learner.found(source))
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            if file.suffix not in (".jsonl", ".json") or not file.is_file():
                continue
            if isinstance(stage := _model(str(file.parent)), _Stage):
                yield stage
            yield from map(_model, _judges_of(file))


def _judges_of(verdicts: Path) -> list[str]:
    """A row names its judge as `A + B, on paraphrases by C`."""
    with verdicts.open(encoding="utf-8", errors="replace") as lines:
        try:
            name = str(json.loads(lines.readline())["judge"])
        except (ValueError, KeyError, TypeError):  # comparisons in any other form
            return []
    return [member for member in name.partition(", on paraphrases")[0].split(" + ") if ":" in member]

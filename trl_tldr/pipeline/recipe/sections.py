"""A recipe's stages: their names, their kinds, and their sections as each layer of the recipe leaves them."""

import re
from collections.abc import Collection, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.kinds import DEFAULT_START, KINDS, ORIGINAL, RECORD_FILE, REFERENCES, STANDARD_STAGES
from trl_tldr.pipeline.recipe.fields import checked, require_known
from trl_tldr.presets import overlay
from trl_tldr.renamed import with_current_names

EVERY_TRAINER = "trainer"  # a section whose keys go to every stage that trains
NAME = re.compile(r"[A-Za-z][\w-]{0,39}", re.ASCII)
# A stage's name is also that of a file, and of a column among these.
TAKEN_NAMES = (
    *(REFERENCES, "longest", "longer_wins", "prompt", "chosen", "rejected", "tokens", "post", "post_id"),
    *("batch", "split", "confidence", "chosen_policy", "rejected_policy"),
)
OWN_KEYS = ("from", "revision", "start", "reference", "labels", "hub_model_id", "run_name")  # that no stage inherits

Section = dict[str, Any]


class Sections:
    """A stage starts from the section named after its kind, as the layers before its own have left that."""

    def __init__(self, top_level: Collection[str]) -> None:
        self._top_level = {*top_level, EVERY_TRAINER, "data"}
        self.kinds = {name: name for name in STANDARD_STAGES}
        self.keys: dict[str, Section] = {name: {} for name in ("data", *KINDS)}
        self._is_before: dict[tuple[str, str], bool] = {}  # as the last `stages` that lists both has them

    def apply(self, layer: dict[str, Any]) -> None:
        listed = checked({"stages": layer.get("stages", [])}, {"stages": list[str]})["stages"]
        layer = {self._spelled(name): keys for name, keys in layer.items()}
        for name in (*listed, *layer):
            if name not in self._top_level:
                self._declare(name, layer.get(name))
        hint = (
            " A stage's setting goes in its section, as in `sft.learning_rate`, and `trainer` sets it for all. A stage "
            "with a name of your own needs a `kind`."
        )
        require_known(layer, [*self._top_level, *self.kinds], hint=hint)
        for name in (EVERY_TRAINER, "data", *self.kinds):
            keys = layer.get(name) or {}
            if not isinstance(keys, dict):
                raise UserError(f"`{name}` is a section of keys, not {keys!r}. Write `{name}.KEY`, or indent its keys.")
            keys = with_current_names(keys)  # a stored run's recipe.yaml is a recipe like any other
            for section in self._trained() if name == EVERY_TRAINER else (name,):
                self.keys[section] = overlay(self.keys[section], _with_parts_kept(self.keys[section], keys))
        for first, second in combinations(dict.fromkeys(listed), 2):
            self._is_before |= {(first, second): True, (second, first): False}

    def finished(self) -> dict[str, Section]:
        """Each stage's section, the evaluations last. It states its kind, unless that is its name."""
        sections = {}
        for name in sorted(self.kinds, key=lambda name: (name != ORIGINAL, KINDS[self.kinds[name]].makes == "figures")):
            keys = {key: value for key, value in self.keys[name].items() if key != "kind"}
            labels = {"labels": earlier} if (earlier := self._labels_before(name)) else {}
            sections[name] = ({} if name in KINDS else {"kind": self.kinds[name]}) | labels | keys
        return sections

    def settle_start(self, listed: Collection[str], run: Path) -> str:
        """The default `start`: the SFT stage, or in a run that has none the recipe's `model`, which becomes a stage."""
        present = [
            name
            for name in self.kinds
            if name in listed or self.keys[name].get("from") or (run / name / RECORD_FILE).is_file()
        ]
        sfts = [name for name in self.kinds if self.kinds[name] == DEFAULT_START]
        on_labels = [name for name in sfts if self.keys[name].get("labels")]  # which come from the start's samples
        tuned = [name for name in present if name in sfts and name not in on_labels]
        own = (self.keys[name] for name in present if self.kinds[name] != "policy" and self.kinds[name] != "eval")
        if not tuned and any(not keys.get("from") for keys in own):
            self._declare(ORIGINAL, None)
        start = tuned[0] if tuned else ORIGINAL if ORIGINAL in self.kinds else DEFAULT_START
        for name in on_labels:
            if not self.keys[name].get("from"):
                self.keys[name]["start"] = self.keys[name].get("start") or start
        return start

    def _trained(self) -> Iterator[str]:
        return (name for name in self.keys if name != "data" and KINDS[self.kinds.get(name, name)].trains)

    def _spelled(self, name: Any) -> Any:
        """The command line does not tell `-` from `_`."""
        return next((known for known in self.kinds if known.replace("-", "_") == name), name)

    def _declare(self, name: Any, keys: Any) -> None:
        stated = keys.get("kind") if isinstance(keys, dict) else None
        kind = self.kinds.get(name, name if name in KINDS else stated)
        if stated is not None:
            require_known([str(stated)], KINDS, f"{name}.kind: ", f" The kinds are {', '.join(KINDS)}.")
        if stated not in (None, kind):
            raise UserError(f"`{name}` is of the kind {kind}, so its `kind` cannot be {stated}. Choose another name.")
        if kind is None or name in self.kinds:
            return
        taken = (*(other for other in self.keys if other != name), *self._top_level, *TAKEN_NAMES)
        others = {other.lower().replace("-", "_") for other in taken}
        if not NAME.fullmatch(str(name)):
            raise UserError(f"A stage cannot be named {name!r}. Use up to 40 letters, digits, _ and -, a letter first.")
        if name.lower().replace("-", "_") in others or (name == "gold" and KINDS[kind].answers):
            raise UserError(f"A stage cannot be named `{name}`, because something else in a run is. Rename it.")
        self.kinds[name] = str(kind)
        self.keys[name] = {key: value for key, value in self.keys[kind].items() if key not in OWN_KEYS}

    def _labels_before(self, name: str) -> list[str]:
        """A stage that learns from comparisons reads those of the stages listed, or else defined, before it."""
        order, learns = list(self.kinds), KINDS[self.kinds[name]].predictor is not None
        labels = (other for other in order if learns and KINDS[self.kinds[other]].makes == "comparisons")
        return [other for other in labels if self._is_before.get((other, name), order.index(other) < order.index(name))]


def _with_parts_kept(earlier: Section, later: Section) -> Section:
    """Changing one entry of a mapping, such as `data.columns`, keeps the others."""
    both = [name for name in later if later[name] and all(isinstance(d.get(name), dict) for d in (earlier, later))]
    return later | {name: earlier[name] | later[name] for name in both}

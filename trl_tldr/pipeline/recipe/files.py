"""Reading recipe files: finding them, YAML as people write it, and `extends`."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from trl_tldr.data.files import read_text
from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE

MAX_RECIPE_BYTES = 1 << 20
MAX_DEPTH, MAX_VALUES = 30, 20_000  # with every alias written out
_REPLACED = (":bool", ":timestamp", ":int", ":float")


class _Loader(yaml.SafeLoader):
    """As in YAML 1.2, `3e-6` is a number, `010` is ten and `no` is a word. A key given twice is refused."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(_REPLACED)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._values, self._sizes = 0, 0, dict[yaml.Node | None, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, mark, is_alias = self._values, self.get_mark(), self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        self._values += self._sizes.get(node, MAX_VALUES + 1) if is_alias or node is None else 1
        if self._values > MAX_VALUES:
            limit = f"{MAX_DEPTH} levels" if node is None else f"{MAX_VALUES:,} values, with its aliases written out"
            raise yaml.MarkedYAMLError(problem=f"it is over the limit of {limit}", problem_mark=mark)
        self._sizes[node] = self._values - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_NUMBER = r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d+)?$|[-+]?\.(?i:inf|nan)$"
for _kind, _pattern in {"bool": "(?i)(true|false)$", "int": r"[-+]?\d[\d_]{0,99}$", "float": _NUMBER}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_kind}", re.compile(_pattern, re.ASCII), list("tTfF-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def shipped_recipes() -> dict[str, Path]:
    return _shipped("")


def shipped_sweeps() -> dict[str, Path]:
    return _shipped("sweeps")


def shipped_launchers() -> dict[str, Path]:
    return _shipped("launchers") | _shipped("launchers", ".sh")


def _shipped(kind: str, suffix: str = ".yaml") -> dict[str, Path]:
    package = Path(__file__).parents[2]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # wheel, checkout
    return {path.stem: path for path in sorted((folder / kind).glob(f"*{suffix}"))}


def find_recipe(name: str, relative_to: Path = Path(), skip: Path | None = None) -> Path:
    path, shipped = relative_to / Path(name).expanduser(), shipped_recipes()
    if path.is_file() and path.resolve() != skip:
        return path.resolve()
    if name in shipped:
        return shipped[name].resolve()
    if (saved := path / RECIPE_FILE).is_file():  # a run's folder
        return saved.resolve()
    if name in shipped_sweeps():
        raise UserError(f"'{name}' is a sweep of several recipes. `trl_tldr sweep {name}` runs it.")
    raise UserError(
        f"'{name}' is neither a file nor a shipped recipe.{suggestion(name, shipped)} "
        f"The shipped recipes are {', '.join(shipped)}. Overrides go after the recipe."
    )


def read_layers(path: Path, children: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """A recipe's ancestors, oldest first, and then itself."""
    if path in children:
        raise UserError(f"Recipes extend each other in a circle: {' -> '.join(p.name for p in (*children, path))}.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, so it is not a recipe.")
    try:
        document = parse_yaml(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `key: value` lines. `trl_tldr recipes show quickstart` prints an example.")
    parent = document.pop("extends", None)
    ancestors = [] if parent is None else read_layers(find_recipe(str(parent), path.parent, path), (*children, path))
    return [*ancestors, (path, document)]


def mapping_layers(recipe: Mapping[str, Any]) -> list[tuple[Path | str, dict[str, Any]]]:
    """The same for a recipe that is given from Python."""
    document = nested(recipe)
    parent = document.pop("extends", None)
    return [*([] if parent is None else read_layers(find_recipe(str(parent)))), ("the recipe", document)]


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python values as a file would give them, with a key such as `ppo.kl_coef` inside its section."""
    document: dict[str, Any] = {}
    for key in sorted(values, key=lambda key: "." in str(key)):  # a section first, and then its parts
        *parents, name = str(key).split(".")
        place = document
        for parent in parents:
            if parent == "lora" and place.get(parent) is True:
                del place[parent]
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise UserError(f"`{key}` sets a part of `{parent}`, which is also set as a whole.")
        place[name] = _as_in_a_file(values[key])
    return document


def _as_in_a_file(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_in_a_file(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_a_file(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value  # a number from NumPy


def suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""

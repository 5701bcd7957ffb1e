"""Reading recipe files: finding them, YAML as people write it, and `extends`."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from trl_tldr.errors import UserError

MAX_RECIPE_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Reads `3e-6` as a number and `no` as a word, as YAML 1.2 does, and refuses a key given twice."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i)(true|false)$"), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def shipped_recipes() -> dict[str, Path]:
    return _shipped("")


def shipped_sweeps() -> dict[str, Path]:
    return _shipped("sweeps")


def shipped_launchers() -> dict[str, Path]:
    return _shipped("launchers")


def _shipped(kind: str) -> dict[str, Path]:
    package = Path(__file__).parents[2]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # wheel, checkout
    return {path.stem: path for path in sorted((folder / kind).glob("*.yaml"))}


def find_recipe(name: str, relative_to: Path = Path(), skip: Path | None = None) -> Path:
    path, shipped = relative_to / Path(name).expanduser(), shipped_recipes()
    if path.is_file() and path.resolve() != skip:
        return path.resolve()
    if name in shipped:
        return shipped[name].resolve()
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
        document = parse_yaml(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `key: value` lines. `trl_tldr recipes show quickstart` prints an example.")
    parent = document.pop("extends", None)
    ancestors = [] if parent is None else read_layers(find_recipe(str(parent), path.parent, path), (*children, path))
    return [*ancestors, (path, document)]


def suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""

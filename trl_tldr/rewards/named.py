"""Reward functions by name, as `file.py:name` or `package.module:name`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import content_name


def named_function(entry: str) -> Callable[..., Any] | None:
    """None if the entry names no function, and so a model."""
    if (place := _place_of_function(entry)) is None:
        return None
    module, name = place
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"`rewards` names `{name}`, but {module.__file__} has no such function.")
    return function


def function_identity(entry: str) -> str | None:
    if (place := _place_of_function(entry)) is None:
        return None
    module, name = place
    return f"{name} in {content_name([Path(module.__file__)], whole=True) if module.__file__ else module.__name__}"


def _place_of_function(entry: str) -> tuple[ModuleType, str] | None:
    source, _, name = entry.rpartition(":")
    if entry.endswith(".py"):
        raise UserError(f"`rewards` names the file '{entry}'. Add the function, as in '{entry}:my_reward'.")
    if not source or not name.isidentifier():
        return None
    if source.endswith(".py") and not (path := Path(source).expanduser().resolve()).is_file():
        raise UserError(f"`rewards` names '{source}', and there is no such file in {Path.cwd()}.")
    try:
        is_file = source.endswith(".py")
        return _run_file(path, content_name([path], whole=True)) if is_file else importlib.import_module(source), name
    except Exception as error:  # the user's own code
        raise UserError(f"`rewards` cannot import '{source}'. {type(error).__name__}: {error}") from error


@cache
def _run_file(path: Path, content: str) -> ModuleType:
    sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(f"trl_tldr_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

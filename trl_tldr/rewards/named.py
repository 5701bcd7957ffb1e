"""Reward functions by name, as `file.py:name` or `package.module:name`."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import Fingerprint, checksum, content_name
from trl_tldr.rewards.imports import CodeFolder, imported_files
from trl_tldr.waiting import waiting_for

# Run folders name this package's own rewards by what their module held in release 0.2. That stays their name, so
# that a new release does not look like a change to the user's reward.
OWN_REWARDS, OWN_REWARDS_CONTENT = "trl_tldr.rewards", "files with content 4cfe3d45e1fe"
OWN_TOOLS = "trl_tldr.tools"


class NamedFunction(NamedTuple):
    name: str
    module: ModuleType
    scope: Callable[[], AbstractContextManager[Any]]  # in which its imports find the files beside it
    key: str = "rewards"  # of the recipe, for messages

    @property
    def function(self) -> Callable[..., Any]:
        if not callable(function := getattr(self.module, self.name, None)):
            raise UserError(f"`{self.key}` names `{self.name}`, but {self.module.__file__} has no such function.")
        return function

    @property
    def identity(self) -> str:
        if self.module.__name__ == OWN_REWARDS:
            return f"{self.name} in {OWN_REWARDS_CONTENT}"
        file = None if self.module.__name__ == OWN_TOOLS else self.module.__file__
        return f"{self.name} in {content_name([Path(file)], whole=True) if file else self.module.__name__}"

    def fingerprint(self) -> Fingerprint:
        """Of the user's modules that its own imports, directly or through others."""
        with self.scope():
            return {f"the module {name}": checksum(file) for name, file in imported_files(self.module).items()}


def named_function(entry: str, key: str = "rewards") -> NamedFunction | None:
    """None if the entry names no function, and so a model."""
    source, _, name = entry.rpartition(":")
    if entry.endswith(".py"):
        raise UserError(f"`{key}` names the file '{entry}'. Add the function, as in '{entry}:my_function'.")
    if not source or not name.isidentifier():
        return None
    if source.endswith(".py") and not (path := Path(source).expanduser().resolve()).is_file():
        raise UserError(f"`{key}` names '{source}', and there is no such file in {Path.cwd()}.")
    try:
        with waiting_for(f"the import of '{source}'"):
            if not source.endswith(".py"):
                return NamedFunction(name, importlib.import_module(source), nullcontext, key)
            folder = CodeFolder.at(path.parent)
            return NamedFunction(name, folder.run(path), folder.scope, key)
    except Exception as error:  # the user's own code
        raise UserError(f"`{key}` cannot import '{source}'. {type(error).__name__}: {error}") from error

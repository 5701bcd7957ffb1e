"""What a reward's file imports: keeping each folder's modules apart, and finding their files."""

import ast
import importlib.util
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from trl_tldr.fingerprints import checksum

# Never the user's own code, also where they are installed from a checkout.
LIBRARIES = ("trl_tldr", "trl", "transformers", "torch", "peft", "datasets", "accelerate", "__main__")
INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
FILE_PREFIX = "trl_tldr_rewards_"


class CodeFolder:
    """A folder with reward files. They import as a script does, but only within `scope`.

    So two folders can each have a `helpers.py`, and neither shadows a library for the rest of the program.
    """

    _known: ClassVar[dict[Path, "CodeFolder"]] = {}

    def __init__(self, path: Path) -> None:
        self._paths = [str(path)]  # and those that its code adds to `sys.path`
        self._modules: dict[str, ModuleType] = {}
        self._checksums: dict[Path, str] = {}  # of the files as they were run

    @classmethod
    def at(cls, path: Path) -> "CodeFolder":
        """Its code is run once, and again after a change."""
        if path not in cls._known or cls._known[path]._has_changed():
            cls._known[path] = cls(path)
        return cls._known[path]

    def _has_changed(self) -> bool:
        return any(not file.is_file() or checksum(file) != was for file, was in self._checksums.items())

    def run(self, file: Path) -> ModuleType:
        if (name := FILE_PREFIX + file.stem) not in self._modules:
            spec: Any = importlib.util.spec_from_file_location(name, file)
            importlib.invalidate_caches()
            with self.scope():
                sys.modules[name] = module = importlib.util.module_from_spec(spec)
                try:
                    spec.loader.exec_module(module)
                except BaseException:
                    del sys.modules[name]
                    raise
        return self._modules[name]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer_paths, skips_bytecode = list(sys.path), sys.dont_write_bytecode
        hidden = {name: sys.modules.pop(name) for name in self._namesakes()}
        outer_names = set(sys.modules)
        sys.modules.update(self._modules)
        sys.path[:0] = self._paths
        sys.dont_write_bytecode = True  # a cached file passes for current if its source changes within the second
        try:
            yield
        finally:
            self._paths += [path for path in sys.path if path not in (*self._paths, *outer_paths)]
            names = [name for name in set(sys.modules) - outer_names if name.partition(".")[0] not in outer_names]
            names = [name for name in names if self._holds(name.partition(".")[0])]
            self._modules = {name: sys.modules.pop(name) for name in names}
            for file in filter(None, map(_file_of, self._modules.values())):
                if file not in self._checksums and file.is_file():
                    self._checksums[file] = checksum(file)
            sys.modules.update(hidden)
            sys.path[:], sys.dont_write_bytecode = outer_paths, skips_bytecode

    def _namesakes(self) -> list[str]:
        """The program's own modules that have the name of one of this folder's."""
        names = {found.name for found in pkgutil.iter_modules(self._paths)} | self._modules.keys()
        loaded = {name for name in names if name in sys.modules and name not in LIBRARIES}
        tops = {name for name in loaded if (file := _file_of(sys.modules[name])) and not _is_installed(file)}
        tops = {name for name in tops if name in self._modules or not self._holds(name)}
        return [name for name in list(sys.modules) if name.partition(".")[0] in tops]

    def _holds(self, top: str) -> bool:
        """Whether the imported module or package of this name is from here."""
        if (spec := getattr(sys.modules.get(top), "__spec__", None)) is None:
            return False
        places = map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
        folders = {Path(path).resolve() for path in self._paths}
        return any(place.parent.resolve() in folders and not _is_installed(place) for place in places)


def _file_of(module: ModuleType) -> Path | None:
    return Path(file) if (file := getattr(module, "__file__", None)) else None


def _is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, INSTALLED))


def imported_files(module: ModuleType) -> dict[str, Path]:
    """By module: the user's files, and those of its own package, that it imports anywhere, also inside functions."""
    package = module.__name__.partition(".")[0]
    found: dict[str, Path] = {}
    unread = [module.__spec__] if module.__spec__ and package not in LIBRARIES else []
    while unread:
        for spec in (spec for name in _names_imported(unread.pop()) for spec in _specs_along(name, package)):
            if spec.has_location and spec.name not in found and Path(str(spec.origin)).is_file():
                found[spec.name] = Path(str(spec.origin))
                unread.append(spec)
    return dict(sorted(found.items()))


def is_users_module(name: str | None) -> bool:
    """A script's, a notebook's, or one that is not installed."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = _file_of(sys.modules[name])
    return file is not None and not _is_installed(file) and name.partition(".")[0] not in LIBRARIES


def user_files(module: ModuleType) -> dict[str, Path]:
    """The same, with the module's own. A library has none."""
    file = _file_of(module)
    if file is None or not file.is_file() or not is_users_module(module.__name__):
        return {}
    return {module.__name__: file} | imported_files(module)


def _names_imported(spec: ModuleSpec) -> Iterator[str]:
    try:
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
    except (OSError, SyntaxError, ValueError):  # compiled code, or a module that is never reached
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (str(name.value) for name in node.args[:1] if isinstance(name, ast.Constant))


def _specs_along(name: str, package: str) -> Iterator[ModuleSpec]:
    """Of `a`, `a.b` and `a.b.c`, as far as they are modules, without running any. Libraries have none."""
    top, *parts = name.split(".")
    try:
        spec = None if top in LIBRARIES else importlib.util.find_spec(top)
    except ValueError:  # an empty name, or a module that was made by hand
        return
    places = list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []
    if top != package and any(_is_installed(Path(place)) for place in places):
        return
    while spec is not None:
        yield spec
        if not (parts and spec.submodule_search_locations):
            return
        parent, part = spec, parts.pop(0)
        # By its last name alone, since a namespace package would otherwise look for its parent among those imported.
        if (spec := PathFinder.find_spec(part, list(parent.submodule_search_locations or ()))) is not None:
            spec.submodule_search_locations = spec.submodule_search_locations and [*spec.submodule_search_locations]
            spec.name = f"{parent.name}.{part}"

"""The user's own metric or preprocessing: loading and calling it, and finding the code that it rests on."""

import ast
import importlib
import inspect
import io
import runpy
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from mpsearch.errors import InputError, suggest
from mpsearch.files import digest

_LOCK = threading.RLock()  # the user's code need not be safe for threads
_INSTALLED = (
    *(sysconfig.get_path(part) for part in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(*site.getsitepackages(), site.getusersitepackages(), Path(__file__).parents[1]),
)


def _is_users(file: str | None) -> bool:
    return bool(file) and not any(Path(str(file)).is_relative_to(str(folder)) for folder in _INSTALLED)


def describe_error(error: BaseException) -> str:
    """With the last line of the user's that it passed through."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    own = [f"{file}:{line}: " for file, line in places if _is_users(file) and not file.startswith("<frozen")]
    said = " ".join(str(error.msg if isinstance(error, SyntaxError) else error).split())[:500]
    return f"{own[-1] if own else ''}{type(error).__name__}: {said}"


@dataclass(frozen=True)
class UserCode:
    """A function or a class that a setting names or holds. It can be sent to another process."""

    setting: str
    given: Any
    version: str  # a digest of all that decides what it does

    @classmethod
    def of(cls, setting: str, given: Any) -> "UserCode":
        return cls(setting, given, digest(*code_of(setting, given)))

    @contextmanager
    def running(self, doing: str, hint: str = "") -> Iterator[Any]:
        """Gives the function, or an instance of the class. What goes wrong becomes one error with a file and a line."""
        file = _load(self.setting, self.given, self.version) if isinstance(self.given, str) else None
        try:
            with file.imports() if file else _LOCK:
                value = file.value if file else self.given
                yield _instance(value) if inspect.isclass(value) else value  # type: ignore[arg-type]
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.setting} failed {doing}: {describe_error(error)}{hint}") from error


@cache
def _instance(kind: type) -> Any:
    return kind()


class _File:
    """FILE.py:NAME, which may import what lies beside it. Those modules are visible only while it runs, so that a
    later run in this process reads them anew."""

    def __init__(self, setting: str, address: str) -> None:
        file, _, name = address.rpartition(":")
        if not Path(file).is_file():
            raise InputError(f"{setting}: {file} does not exist. Paths are relative to the experiment file.")
        self.file = Path(file)
        self.modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()
        try:
            with self.imports():
                names = runpy.run_path(file)
        except (Exception, SystemExit) as error:
            raise InputError(f"{setting}: '{name}' could not be loaded: {describe_error(error)}") from error
        if name not in names:
            raise InputError(f"{setting}: {file} has no '{name}'. {suggest(name, (n for n in names if n[0] != '_'))}")
        self.value = names[name]

    @contextmanager
    def imports(self) -> Iterator[None]:
        with _LOCK:
            before, setting, folder = set(sys.modules), sys.dont_write_bytecode, str(self.file.parent)
            sys.path.append(folder)  # last, so that nothing there hides a library
            sys.modules.update(self.modules)
            sys.dont_write_bytecode = True  # Python trusts bytecode over an edit made in the same second
            try:
                yield
            finally:
                sys.dont_write_bytecode = setting
                del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
                for name in set(sys.modules) - before:
                    module = vars(sys.modules[name])
                    if _is_users(module.get("__file__") or next(iter(module.get("__path__", ())), None)):
                        self.modules[name] = sys.modules.pop(name)


@cache
def _load(setting: str, address: str, version: str) -> _File:
    """`version` tells one state of the code from another."""
    return _File(setting, address)


def code_of(setting: str, function: Any) -> list[object]:
    """All that decides what the function does, short of installed packages: its own code, its name, and the code of
    the user's modules that it imports, however indirectly."""
    if isinstance(function, str):
        loaded = _File(setting, function)
        folders = [*sys.path, str(loaded.file.parent)]
        files = [Path(file) for module in loaded.modules.values() if (file := vars(module).get("__file__"))]
        imported = _with_imports([loaded.file, *files], folders)
        own: list[object] = [loaded.file.read_bytes(), function.rpartition(":")[2]]
        return own + sorted(file.read_bytes() for file in imported - {loaded.file})
    pickler = _NotingPickler(content := io.BytesIO())
    try:
        pickler.dump(function)
    except Exception as error:  # whatever an object's own __reduce__ raises
        raise InputError(
            f"The {setting} cannot be pickled for another process: {error!r}. Name it as FILE.py:NAME."
        ) from None
    files = [file for name in pickler.modules - {"__main__"} for file in _files_of(name, sys.path)]
    return [content.getvalue(), "", *sorted(file.read_bytes() for file in _with_imports(files, sys.path))]


class _NotingPickler(cloudpickle.Pickler):
    """A pickle only names what can be imported, so the modules that it leans on are noted."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, CodeType):
            self.modules.update(value.co_names)  # among them, what it imports when it runs
        elif (isinstance(value, FunctionType) or inspect.isclass(value)) and reduced is NotImplemented:
            self.modules.add(value.__module__)
        return reduced


def _files_of(module: str, folders: Iterable[str]) -> Iterator[Path]:
    """The user's files that importing this module would run."""
    places = list(folders)
    for part in module.split("."):
        spec = PathFinder.find_spec(part, places)
        if spec is None:
            return
        if spec.origin and _is_users(spec.origin) and Path(spec.origin).is_file():
            yield Path(spec.origin)
        places = list(spec.submodule_search_locations or ())


def _with_imports(files: Iterable[Path], folders: Iterable[str]) -> set[Path]:
    """Read from the source, since an import inside a function has not run yet."""
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        for module, level in _imported(file):
            places = [str(parent) for parent in file.parents[level - 1 : level]] if level else folders
            waiting += _files_of(module, places)
    return found


def _imported(file: Path) -> Iterator[tuple[str, int]]:
    """Each module's name, and how many dots stand before it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that will say so itself when it is imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}".lstrip("."), node.level) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from ((str(first.value), 0) for first in node.args[:1] if isinstance(first, ast.Constant))

"""The user's code: how it is imported, and the inventory of its packages and files.

The inventory says which packages a saved model may import, which files remote workers receive, and which checksums
the provenance lists. It cannot list everything that code reads, so it never justifies reusing a cached result: that
takes an unchanged operator trace (``fingerprint.py``). Source is parsed, since a function may import when called.
"""

import ast
import logging
import os
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, SourceFileLoader, all_suffixes
from importlib.util import find_spec
from itertools import filterfalse, product
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shaketable.harness.storage.task_cache import CacheKey
from shaketable.records.files import compute_checksum

logger = logging.getLogger("shaketable")

PACKAGE_DIRECTORY = Path(__file__).parents[2]
FRAMEWORK_PACKAGES = {"shaketable", "torch", "numpy", "scipy", *sys.stdlib_module_names}
"""Not user code: their versions are part of every cache key."""
LIBRARY_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages(), str(Path(os.__file__).parent))
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
NATIVE_SUFFIXES = {
    *(".safetensors", ".onnx", ".tflite", ".ubj", ".pt", ".pth"),
    *(".h5", ".hdf5", ".mat", ".nc", ".parquet", ".sqlite", ".db"),
}
"""Formats that libraries open in native code, which raises no audit event."""


@dataclass
class UserCode:
    """Some modules and their transitive imports, including those inside functions. Nothing is imported to list them."""

    packages: set[str] = field(default_factory=set)
    """The top-level packages, including installed libraries."""
    checksums: dict[Path, str] = field(default_factory=dict)
    """The checksum of each source file that is not installed, and of each native data file that those name."""

    @classmethod
    def from_modules(cls, modules: Iterable[str], home: Path, texts: Iterable[str] = ()) -> "UserCode":
        """Return the inventory of ``modules``, with the data files that they or ``texts`` name, from ``home``."""
        code, root_packages = cls(), {module.partition(".")[0] for module in modules} - FRAMEWORK_PACKAGES
        queue, strings = sorted(root_packages), set(texts)
        for package in queue:
            if package in code.packages or package in FRAMEWORK_PACKAGES:
                continue
            if (files := _list_package_files(package)) or package in root_packages:  # a namespace may have no files
                code.packages.add(package)
            if files and not _is_installed(files[0]):
                code.add_files(files)
                for file in files:
                    imports, constants = _parse_source(file)
                    queue += sorted(imports)
                    strings |= constants
        if root_packages:
            directories = [home, Path(), *(file.parent for file in code.checksums)]
            names = sorted(text for text in strings if text.endswith(tuple(NATIVE_SUFFIXES)))
            paths = (directory / name for name, directory in product(names, dict.fromkeys(directories)))
            code.add_files(file.resolve() for file in paths if os.path.isfile(file))  # noqa: PTH113
        return code

    def add_files(self, files: Iterable[Path]) -> None:
        self.checksums |= {file: compute_checksum(file) for file in files}


def is_user_code(modules: Iterable[str]) -> bool:
    return any(module.partition(".")[0] not in FRAMEWORK_PACKAGES for module in modules)


@cache
def compute_package_key() -> CacheKey:
    """Return a key for shaketable's source, which can change in a checkout while the version stays the same."""
    return CacheKey.from_parts(
        [compute_checksum(file) for file in sorted(PACKAGE_DIRECTORY.rglob("*.py")) if "reports" not in file.parts[-3:]]
    )


class _UncachedSourceLoader(SourceFileLoader):
    """Neither reads nor writes bytecode, which Python takes for current after a same-length edit within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _UserSourceFinder:
    """Loads the user's modules from their source. Installed libraries keep their bytecode cache."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _UserSourceFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            source = Path(spec.origin)
            if not (_is_installed(source) or source.is_relative_to(PACKAGE_DIRECTORY)):
                spec.loader = _UncachedSourceLoader(name, spec.origin)
        return spec


@contextmanager
def use_import_directory(directory: Path) -> Iterator[None]:
    """Make the modules in ``directory`` importable, and hide imported modules of the same names until exit.

    Otherwise an audit with a ``nets.py`` could get the model from the ``nets.py`` of another directory.
    """
    home = directory.resolve()
    local_packages = {path.stem for path in home.glob("*.py")} | {path.parent.name for path in home.glob("*/*.py")}
    local_packages -= {"shaketable", *sys.stdlib_module_names}

    def list_modules() -> dict[str, Path]:
        paths = {
            name: getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] in local_packages
        }
        return {name: Path(file).resolve() for name, file in paths.items() if file}

    def is_local(name: str, file: Path) -> bool:
        return file == (root := home / name.partition(".")[0]).with_suffix(".py") or file.is_relative_to(root)

    shadowed_modules = {
        name: sys.modules.pop(name)
        for name, file in list_modules().items()
        if not (is_local(name, file) or _is_installed(file))
    }
    initial_modules, finder = set(sys.modules), _UserSourceFinder()
    sys.path.insert(0, str(home))
    sys.meta_path.insert(0, finder)
    invalidate_caches()
    try:
        yield
    finally:
        for name, file in list_modules().items():
            if name not in initial_modules and is_local(name, file):
                del sys.modules[name]
        sys.path.remove(str(home))
        sys.meta_path.remove(finder)
        sys.modules.update(shadowed_modules)


_read_logs: list[set[Path]] = []


@contextmanager
def record_file_reads() -> Iterator[set[Path]]:
    """Yield a set that collects the files that Python opens for reading, except those of installed packages."""
    _install_audit_hook()
    _read_logs.append(set())
    try:
        yield _read_logs[-1]
    finally:
        _read_logs.pop()


@cache
def _install_audit_hook() -> None:
    ignored_prefixes = (*LIBRARY_DIRECTORIES, str(PACKAGE_DIRECTORY), *SYSTEM_DIRECTORIES)

    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if _read_logs and event == "open" and not isinstance(arguments[0], int):
            path, flags = Path(os.fsdecode(arguments[0])).absolute(), arguments[2]
            if not flags & (os.O_WRONLY | os.O_CREAT) and not str(path).startswith(ignored_prefixes):
                if path.parent.name == "__pycache__":
                    path = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
                _read_logs[-1].add(path)

    sys.addaudithook(record_open)


def _list_package_files(package: str) -> list[Path]:
    """Return a package's module files without importing it. For an installed one, only its ``__init__``."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError) as error:
        logger.debug("The package %s has no files to list: %s", package, error)
        spec = None
    if spec is None:
        return []
    init_files = [Path(spec.origin)] if spec.origin and spec.has_location else []
    directories = filterfalse(_is_installed, map(Path, spec.submodule_search_locations or ()))
    module_files = (
        file for directory in directories for suffix in all_suffixes() for file in sorted(directory.rglob(f"*{suffix}"))
    )
    return [*dict.fromkeys([*init_files, *(file for file in module_files if "__pycache__" not in file.parts)])]


def _parse_source(file: Path) -> tuple[set[str], set[str]]:
    """Return the top-level packages that ``file`` imports, and its string literals."""
    modules, strings = set(), set()
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        logger.debug("%s is not Python source, so its imports are not followed: %s", file, error)
        return set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
    return {module.partition(".")[0] for module in modules}, strings


def _is_installed(path: Path) -> bool:
    return str(path).startswith(LIBRARY_DIRECTORIES)

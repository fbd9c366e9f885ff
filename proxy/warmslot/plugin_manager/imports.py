"""Importing plugins' code, and knowing when it has changed.

A file is imported anew after an edit, with the modules beside it. An installed package is not: other code may hold its
classes, and it may have compiled parts.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType

import xxhash

from warmslot.file_watch import Stamps, stamps_of

_packages: dict[str, Stamps] = {}
"""By the value of an entry point: the files of its package, as they were when it was imported."""


class _Folder:
    """One that holds a plugin's file, and perhaps modules for it to import."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_added = str(path) not in sys.path
        """Whether its place on `sys.path` is ours to choose."""
        self._foreign = frozenset(sys.modules).difference(*(other.modules() for other in _folders.values()))
        """Modules that are no plugin's, though the folder may be theirs too."""
        self._stamps = stamps_of(path.glob("*.py"))
        self.edits = 0
        self.imported: set[Path] = set()
        """It keeps the files that an edit has broken, whose next save must be seen."""

    def names(self) -> set[str]:
        """Those by which its entries would be imported."""
        return {entry.stem for entry in self.path.glob("*")} - self._foreign

    def modules(self) -> dict[str, Path]:
        """Those that have been imported from it. A virtual environment inside it does not count."""
        names = self.names()
        found = {}
        for name, module in sys.modules.copy().items():
            top = name.partition(".")[0]
            file = getattr(module, "__file__", None) if top in names else None
            if file and (Path(file) == self.path / f"{top}.py" or Path(file).is_relative_to(self.path / top)):
                found[name] = Path(file)
        self.imported.update(found.values())
        return found

    def drop_modules(self) -> None:
        for name in self.modules():
            del sys.modules[name]

    def drop_if_edited(self) -> None:
        self.modules()
        if any(self._stamps.get(file) != stamp for file, stamp in stamps_of(self.imported).items()):
            self.drop_modules()
            self._stamps = stamps_of([*self.path.glob("*.py"), *self.imported])
            self.edits += 1

    def note_imports(self) -> None:
        self._stamps |= stamps_of(self.modules().values())


_folders: dict[Path, _Folder] = {}
_tried: set[Path] = set()


def import_file(path: Path) -> ModuleType:
    _tried.add(path)
    source = path.read_bytes()
    if path.parent not in _folders:
        _folders[path.parent] = _Folder(path.parent)
    folder = _folders[path.parent]
    folder.drop_if_edited()
    # Named by content, so that models share one import, and an edited file is imported anew.
    name = f"warmslot_plugin_{xxhash.xxh3_64_hexdigest(bytes(path) + source)}_{folder.edits}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            with _importing_from(folder):
                exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def files_imported_by(path: Path) -> set[Path]:
    """A plugin's own file, and the modules that have been imported from its folder."""
    folder = _folders.get(path.parent)
    return {path, *(folder.imported if folder else ())}


def tried_files() -> set[Path]:
    """With those of plugins that did not load, which no configuration in force names."""
    return set().union(*map(files_imported_by, _tried))


def import_installed(point: EntryPoint) -> object:
    importlib.invalidate_caches()  # It may have been installed since the start.
    found = point.load()
    if point.value not in _packages:
        package = sys.modules[point.module.partition(".")[0]]
        files = [file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py")]
        _packages[point.value] = stamps_of(files or [Path(str(package.__file__))])
    return found


def needs_restart(origin: str) -> bool:
    """Whether the package of this entry point has changed since it was imported."""
    stamps = _packages.get(origin, {})
    return stamps_of(stamps) != stamps


@contextlib.contextmanager
def _importing_from(folder: _Folder) -> Iterator[None]:
    """The folder comes after the libraries, so that its files hide none, and before other plugins' folders."""
    others = [other for other in _folders.values() if other is not folder]
    for other in others:
        if not folder.names().isdisjoint(other.modules()):
            other.drop_modules()
    ours = [str(one.path) for one in (folder, *others) if one.is_added]
    sys.path[:] = [entry for entry in sys.path if entry not in ours] + ours
    importlib.invalidate_caches()
    # Bytecode would count as fresh after an edit of the same size in the same second.
    was_off = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = was_off
        folder.note_imports()

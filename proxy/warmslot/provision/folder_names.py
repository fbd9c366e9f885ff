"""Which file of `models_dir` each name reaches. A name keeps its file, over restarts too: format 1."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from warmslot.checksums import CacheFile
from warmslot.provision.files import write_record
from warmslot.provision.folders import Found, Scan

log = logging.getLogger(__name__)

FOLDER = Path("names", "v1")
MAX_ABSENT = 5000
"""Names that stay reserved for files that have gone, since a drive may come back."""


class FolderNames:
    def __init__(self, scan: Scan, record: Path, earlier: "FolderNames | None", *, as_router: bool) -> None:
        """`earlier` is what was in force before a reload. At a start, `record` is read."""
        self._record: Path = earlier._record if earlier else record
        self._saved: dict[str, Path] = earlier._saved if earlier else _read(record)
        self._files: dict[str, Path] = dict(earlier._files if earlier else self._saved)
        """In the order in which the names were first given."""
        self._give_names(scan, as_router=as_router)

        present = {found.model: found for found in scan.found}
        absent = [name for name, file in self._files.items() if file not in present]
        for name in absent[:-MAX_ABSENT]:
            del self._files[name]
        self.found = {name: present[file] for name, file in self._files.items() if file in present}
        """The model that each name reaches."""
        first_names: dict[Found, str] = {}
        for name, found in self.found.items():
            first_names.setdefault(found, name)
        self.listed = {name: found for found, name in first_names.items()}
        """Each model under its first name, from the one that has been there longest."""

    def save(self) -> None:
        if self._files == self._saved:
            return
        # A file's name need not be UTF-8, which JSON must be.
        pairs = [[quote(os.fsencode(one)) for one in (name, file)] for name, file in self._files.items()]
        try:
            write_record(self._record, pairs)
        except OSError as error:
            log.warning("Can't note in %s which file has which name: %s", self._record, error.strerror)
        else:
            self._saved = dict(self._files)

    def _give_names(self, scan: Scan, *, as_router: bool) -> None:
        """Only a new file takes a name over, and only from one that has gone: that is how a moved file looks."""
        named = set(self._files.values())
        new = [found for found in scan.found if found.model not in named]
        present = {found.model for found in scan.found} | scan.skipped.keys()
        taken = {name for name, file in self._files.items() if file in present}
        firsts = _first_names(new, taken, as_router=as_router)
        others = [(name, found) for found in new for name in (found.router_name, *found.names[:2], found.model.name)]
        for name, found in (*sorted(firsts.items(), key=lambda item: item[0].lower()), *others):
            if name not in taken:
                taken.add(name)
                self._files[name] = found.model


def _first_names(new: Sequence[Found], taken: set[str], *, as_router: bool) -> dict[str, Found]:
    """Each model under the first of its names that no other has."""
    named: dict[str, Found] = {}
    rest = {found: (found.router_name, *found.names) if as_router else found.names for found in new}
    for level in range(5 if as_router else 4):
        counts = Counter(names[level] for names in rest.values())
        for found, names in list(rest.items()):
            name = names[level]
            if counts[name] == 1 and name not in named and name not in taken:
                named[name] = found
                del rest[found]
    return named


def _read(record: Path) -> dict[str, Path]:
    pairs = ([os.fsdecode(unquote_to_bytes(one)) for one in pair] for pair in CacheFile(record).read() or ())
    return {name: Path(file) for name, file in pairs}

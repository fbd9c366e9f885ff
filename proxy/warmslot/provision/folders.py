"""Finding the models in a tree of folders: a plain one, LM Studio's, or the Hugging Face cache."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warmslot.errors import SetupError
from warmslot.llamacpp.metadata import Header, read_header
from warmslot.provision import gguf_files

MAX_ENTRIES = 50_000
"""Of one tree, so that naming a home folder by mistake does not hold up the start."""
_HUB_REPOSITORY = re.compile(r"models--(.+?)--(.+)")


@dataclass(frozen=True)
class Found:
    model: Path
    mmproj: Path | None

    names: tuple[str, ...]
    """From the shortest to one that no other file has."""

    router_name: str
    """What llama-server's router calls it."""


@dataclass
class Scan:
    found: list[Found] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)


def scan(roots: Sequence[Path], patience: float = 0.2) -> Scan:
    """Telling a file that was cut short means reading past its vocabulary, which takes up to 0.1 s.

    So that is done, smallest file first, for `patience` seconds. The next scan goes on from there.
    """
    result = Scan()
    seen = set[str]()
    deadline = time.monotonic() + patience
    groups = [(root, folder, files) for root in roots for folder, files in _groups(root, seen, result.skipped)]
    headers: dict[Path, Header] = {}
    for file in sorted((file for _, _, files in groups for file in files), key=_size):
        try:
            if not file.name.lower().endswith(".gguf"):
                raise SetupError(f"{file} does not end in .gguf. It may be a download that has not finished.")
            if file == gguf_files.check(file, is_thorough=time.monotonic() < deadline):
                headers[file] = read_header(file, is_thorough=False)
        except SetupError as error:
            result.skipped[file] = str(error)
    for root, folder, files in groups:
        result.found += _models(
            root, folder, {file: headers[file] for file in files if file in headers}, result.skipped
        )
    return result


def _groups(root: Path, seen: set[str], skipped: dict[Path, str]) -> Iterator[tuple[Path, list[Path]]]:
    """The GGUF files of each folder, or of each repository in the Hugging Face cache."""

    def complain(error: OSError) -> None:
        skipped[Path(error.filename)] = f"Cannot read {error.filename}: {error.strerror}"

    entries = 0
    for name, subfolders, files in os.walk(root, onerror=complain, followlinks=True):
        folder = Path(name)
        real = os.path.realpath(name)
        entries += len(subfolders) + len(files)
        if entries > MAX_ENTRIES:
            skipped[root] = f"{root} has more than {MAX_ENTRIES:,} files. Those from {folder} on were not looked at."
            return
        is_repository = "snapshots" in subfolders and _HUB_REPOSITORY.fullmatch(folder.name)
        subfolders[:] = [] if real in seen or is_repository else sorted(one for one in subfolders if one[0] != ".")
        if real in seen:
            continue
        seen.add(real)
        if is_repository:
            yield folder, _cached(folder)
        else:
            yield folder, [folder / file for file in sorted(files) if ".gguf" in file.lower()]


def _cached(repository: Path) -> list[Path]:
    """One file of each name. A quantization that was fetched long ago is only in an old snapshot."""
    main = ""
    with contextlib.suppress(OSError, ValueError):
        main = (repository / "refs" / "main").read_text().strip()
    snapshots = sorted(repository.glob("snapshots/*/"), key=lambda one: (one.name == main, one.stat().st_mtime))
    return sorted({file.relative_to(one): file for one in snapshots for file in one.rglob("*.gguf")}.values())


def _models(root: Path, folder: Path, headers: dict[Path, Header], skipped: dict[Path, str]) -> Iterator[Found]:
    files: defaultdict[str, list[Path]] = defaultdict(list)
    for file, header in headers.items():
        kind = _kind(file, header)
        files[kind].append(file)
        if kind not in ("model", "projector"):
            skipped[file] = f"{file} is not a model: it is of the type `{kind}`."
    repository = _HUB_REPOSITORY.fullmatch(folder.name)
    projectors = gguf_files.pair(files["model"], files["projector"], is_own_folder=folder != root or bool(repository))
    if not projectors:
        skipped |= {one: f"{one} is a projector, but no model beside it has its name." for one in files["projector"]}
    for file in files["model"]:
        stem = router_name = gguf_files.stem(file.name)
        if repository:
            router_name = ":".join(filter(None, ["/".join(repository.groups()), gguf_files.quant(file.name)]))
        elif folder.parent == root and len(files["model"]) == 1:
            router_name = folder.name
        inner = f"{'/'.join(repository.groups())}/{stem}" if repository else str(folder.relative_to(root) / stem)
        names = (stem, inner, f"{root.name}/{inner}", str(file))
        yield Found(file, projectors.get(file), names, router_name)


def _kind(file: Path, header: Header) -> str:
    if header.metadata.get("general.architecture") == "clip" or "mmproj" in file.name.lower():
        return "projector"
    return "draft head" if gguf_files.is_draft_head(file.name) else str(header.metadata.get("general.type", "model"))


def _size(file: Path) -> int:
    with contextlib.suppress(OSError):
        return file.stat().st_size
    return 0

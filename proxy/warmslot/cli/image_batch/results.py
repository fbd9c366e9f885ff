"""The JSON Lines output, which is also the record that a later run resumes from."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from warmslot.errors import SetupError
from warmslot.plugin import JSON

FORMAT_VERSION = 1
_LINE_START = b'{"version": '


class Results:
    def __init__(self, stream: TextIO, prompt: str, done: set[tuple[str, str]]) -> None:
        self._stream = stream
        self._prompt = prompt
        self._done = done

    def has(self, file: Path, digest: str) -> bool:
        return (str(file), digest) in self._done

    def add(self, file: Path, digest: str | None, outcome: JSON) -> None:
        line = {"version": FORMAT_VERSION, "file": str(file), "sha256": digest, "prompt": self._prompt, **outcome}
        try:
            self._stream.write(json.dumps(line) + "\n")
            self._stream.flush()
        except OSError as error:
            raise SetupError(f"Can't write the results: {error.strerror}") from None


@contextlib.contextmanager
def open_results(path: Path | None, prompt: str) -> Iterator[Results]:
    """Appends to `path`, whose answers to `prompt` count as done. None is standard output."""
    if path is None:
        yield Results(sys.stdout, prompt, set())
        return
    try:
        done = set()
        if path.is_file():
            with path.open("r+b") as earlier:
                done = _answered(earlier, path, prompt)
        stream = path.open("a", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Can't use {path} for the results: {error.strerror}") from None
    with stream:
        yield Results(stream, prompt, done)


def _answered(file: BinaryIO, path: Path, prompt: str) -> set[tuple[str, str]]:
    done = set()
    for number, text in enumerate(file, 1):
        if not text.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)]):
            file.truncate(file.tell() - len(text))  # A run was killed as it wrote this.
            break
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            if line["version"] != FORMAT_VERSION:
                raise SetupError(f"{path} was written by another version of Warmslot. Name another --output.")
            if line["prompt"] == prompt and "error" not in line:
                done.add((line["file"], line["sha256"]))
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"Line {number} of {path} is not a result of ours. Name another --output.") from None
    return done

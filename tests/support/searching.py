"""Searching the folders of a Warmslot that may be running."""

import contextlib


def contents(*folders):
    """Each file's bytes, so that a database's free pages and its journal count.

    A file that goes during the search may have moved to a place that was passed, so the search then starts again.
    """
    while True:
        with contextlib.suppress(FileNotFoundError):
            return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def files_that_hold(text, *folders):
    return sorted(path.name for path, data in contents(*folders).items() if text.encode() in data)

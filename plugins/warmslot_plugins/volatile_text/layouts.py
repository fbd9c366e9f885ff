"""Learning which lines vary between near-identical system prompts.

A layout is a system prompt's steady runs of lines, as digests, with a gap between each two. Here a sentence counts
as a line, as some prompts are one long line. The first prompt of its kind gives a layout with gaps only where it
describes an agent's folder. Each near copy that does not fit it opens gaps where the two differ.
"""

import asyncio
import bisect
import difflib
import itertools
import re
from dataclasses import dataclass
from typing import Self

from warmslot.plugin import Storage
from warmslot_plugins.volatile_text.history import History, digest
from warmslot_plugins.volatile_text.workspace import Workspace

MAX_LAYOUTS = 16
"""For each scope. The one that was used longest ago goes first."""
MAX_CHARS = 256 * 1024
MAX_LINES = 4000
MIN_SHARED = 0.5
"""The part of each of two prompts that they must share to be near copies."""
MIN_RUN_CHARS = 120
"""Less than this between two gaps is taken for a coincidence, such as a heading inside a git status."""

_LINE = re.compile(r".+?(?:[.!?] +(?=\S)|\n|$)|\n")
_FIELD = re.compile(r"\W{0,8}[\w' ]{1,40}: .{0,80}[^.\n]\n")
_MAX_FIELDS = 6
_INDEX = "layouts"
_START = digest(0)
_END = digest(1)


@dataclass(frozen=True, slots=True)
class Layout:
    runs: list[list[str]]

    size: int
    """Of the first prompt of its kind, so that a chain of near copies can't wear a layout away."""

    @classmethod
    def first(cls, prompt: "_Prompt", workspace: Workspace | None) -> "Layout":
        whole = cls([prompt.names], prompt.size)
        ends = list(itertools.accumulate(map(len, prompt.lines)))
        elsewhere = list(prompt.names)
        for mention in workspace.mentions("".join(prompt.lines)) if workspace else ():
            for line in range(bisect.bisect(ends, mention.start), bisect.bisect(ends, mention[-1]) + 1):
                elsewhere[line] = "other"
        if elsewhere == prompt.names:
            return whole
        return cls([elsewhere], prompt.size).widened(prompt) or whole

    @property
    def key(self) -> str:
        return f"layout:{digest(self.runs)}"

    def gaps_in(self, prompt: "_Prompt") -> list[range] | None:
        """The lines in each gap. None if the prompt lacks a steady line, or has more where there is no gap."""
        # Digests are all of one width, so a search of their text is a search for a run of lines.
        runs = [list(run) for run in self.runs]
        runs[0].insert(0, _START)
        runs[-1].append(_END)
        text = _spelled([_START, *prompt.names, _END])
        width = len(_spelled([_START]))
        gaps = []
        end = 0
        for run in map(_spelled, runs):
            start = text.find(run, end)
            if start < 0:
                return None
            gaps.append(range(end // width - 1, start // width - 1))
            end = start + len(run)
        return gaps[1:]

    def widened(self, prompt: "_Prompt") -> "Layout | None":
        """A layout that fits the prompt as well. None if it is no near copy."""
        steady = [*itertools.chain.from_iterable([*run, "gap"] for run in self.runs)][:-1]
        if not self._is_near(prompt, set(steady)):
            return None
        blocks = difflib.SequenceMatcher(None, steady, prompt.names).get_matching_blocks()[:-1]
        runs: list[list[str]] = [[]]
        ours = theirs = 0
        for block in blocks:
            is_first = block.a == block.b == 0
            is_last = (block.a + block.size, block.b + block.size) == (len(steady), len(prompt.names))
            run = prompt.run(block.b, block.b + block.size, is_first=is_first, is_last=is_last)
            if run and (is_first or is_last or sum(len(prompt.lines[line]) for line in run) >= MIN_RUN_CHARS):
                if is_first:
                    runs.clear()  # The empty run stood for a gap at the start.
                runs.append(prompt.names[run.start : run.stop])
                ours = block.a + run.stop - block.b
                theirs = run.stop
        if (ours, theirs) != (len(steady), len(prompt.names)):
            runs.append([])
        return Layout(runs, self.size) if self._is_near(prompt, {*itertools.chain(*runs)}) else None

    def _is_near(self, prompt: "_Prompt", steady: set[str]) -> bool:
        shared = sum(len(line) for name, line in zip(prompt.names, prompt.lines, strict=True) if name in steady)
        return shared >= MIN_SHARED * max(self.size, prompt.size)


@dataclass(frozen=True, slots=True)
class _Prompt:
    lines: list[str]
    names: list[str]
    size: int

    @classmethod
    def of(cls, text: str) -> Self | None:
        lines = [match[0] for match in itertools.islice(_LINE.finditer(f"{text}\n"), MAX_LINES + 1)]
        return cls(lines, list(map(digest, lines)), len(text)) if len(lines) <= MAX_LINES else None

    def run(self, start: int, stop: int, *, is_first: bool, is_last: bool) -> range:
        """Less the `Name: value` lines next to a gap. Where the folder differs today, the date will tomorrow."""
        first = start if is_first else start + _MAX_FIELDS
        last = stop if is_last else stop - _MAX_FIELDS
        while start < min(first, stop) and _FIELD.fullmatch(self.lines[start]):
            start += 1
        while stop > max(last, start) and _FIELD.fullmatch(self.lines[stop - 1]):
            stop -= 1
        return range(start, stop)


class Layouts:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._learning = asyncio.Lock()

    async def split(
        self, scope: str, history: History, used: str | None, workspace: Workspace | None
    ) -> tuple[str | None, dict[str, str]]:
        """Put stand-ins in the system prompt. Returns its layout's key, and the notes by name.

        A conversation keeps the layout that it `used` while that fits, so that a newcomer never changes its prefix.
        """
        text = history.preamble_text()
        is_usable = history.asked and 0 < len(text) <= MAX_CHARS
        prompt = _Prompt.of(text) if is_usable else None
        if not prompt:
            return None, {}
        layout = await self._layout_for(scope, prompt, used, workspace)
        pieces = []
        notes = {}
        end = 0
        for number, gap in enumerate(layout.gaps_in(prompt) or (), 1):
            pieces += [*prompt.lines[end : gap.start], f"[See system-note {number}, if any]\n"]
            end = gap.stop
            if lines := "".join(prompt.lines[gap.start : gap.stop]).strip("\n"):
                notes[f"{layout.key}:{number}"] = f'<system-note id="{number}">\n{lines}\n</system-note>'
        if pieces:
            # A message that only some prompts have is a gap like any other, so the messages become one.
            history.set_preamble("".join([*pieces, *prompt.lines[end:]]).removesuffix("\n"))
        return layout.key, notes

    async def _layout_for(self, scope: str, prompt: _Prompt, used: str | None, workspace: Workspace | None) -> Layout:
        kept = self._storage.get(scope, used) if used else None
        if kept and Layout(**kept).gaps_in(prompt) is not None:
            return Layout(**kept)
        async with self._learning:
            keys: list[str] = self._storage.get(scope, _INDEX) or []
            stored = self._storage.get_many(scope, keys)
            known = {key: Layout(**stored[key]) for key in keys if key in stored}
            replaced, layout = await asyncio.to_thread(_choose, known, prompt, workspace)
            if layout.key not in known:
                self._storage.put(scope, layout.key, layout)
            if keys[:1] != [layout.key]:
                others = [key for key in known if key not in (replaced, layout.key)]
                self._storage.put(scope, _INDEX, [layout.key, *others][:MAX_LAYOUTS])
            return layout


def _choose(known: dict[str, Layout], prompt: _Prompt, workspace: Workspace | None) -> tuple[str | None, Layout]:
    """A layout for the prompt, and the key of the one that it replaces."""
    fitting = [layout for layout in known.values() if layout.gaps_in(prompt) is not None]
    if fitting:
        return None, max(fitting, key=_steady_lines)
    widened = [(key, wider) for key, layout in known.items() if (wider := layout.widened(prompt))]
    if widened:
        return max(widened, key=lambda pair: _steady_lines(pair[1]))
    return None, Layout.first(prompt, workspace)


def _spelled(names: list[str]) -> str:
    return "".join(f"{name} " for name in names)


def _steady_lines(layout: Layout) -> int:
    return sum(map(len, layout.runs))

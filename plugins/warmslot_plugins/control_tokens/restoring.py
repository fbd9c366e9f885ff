"""Taking the marks out of a reply that copied escaped tokens."""

from collections.abc import Iterable

import regex

from warmslot.plugin import BufferingWatcher, Delta

_CONTEXT_CHARS = len(r"\u003c")
_CONTENT = "content"
_REASONING = "reasoning"


class Restorer(BufferingWatcher):
    """The mark itself goes wherever it stands. Spelled as `\\u2063`, it goes only after a token's first character."""

    keeps_raw = True

    def __init__(self, mark: str, tokens: Iterable[str], written: list[str]) -> None:
        """`written` collects the reply as the model wrote it."""
        firsts = {token[0] for token in tokens}
        spellings = [*map(regex.escape, firsts), *(rf"\\u(?i:{ord(first):04x})" for first in firsts)]
        # JSON inside JSON has more backslashes.
        self._spelled = regex.compile(rf"(?<={'|'.join(spellings)})\\{{1,8}}u(?i:{ord(mark):04x})")
        self._mark = mark
        self._written = written
        self._place: str | int = _CONTENT
        """Where the model is writing: in the content, the reasoning, or the call with this index."""
        self._before = ""
        self._held = ""
        """What may be the start of a spelled mark."""

    def __call__(self, delta: Delta) -> None:
        mended: dict[str | int, str] = {}
        functions = [(call["index"], call["function"]) for call in delta.tool_calls if "function" in call]
        self._take(_REASONING, delta.reasoning, mended)
        self._take(_CONTENT, delta.content, mended)
        for index, function in functions:
            self._take(index, function.get("arguments", ""), mended)
        if delta.finish_reason:
            self._release(mended)

        delta.reasoning = mended.pop(_REASONING, "")
        delta.content = mended.pop(_CONTENT, "")
        for index, function in functions:
            if function.get("name"):
                function["name"] = self._spelled.sub("", function["name"]).replace(self._mark, "")
            if "arguments" in function:
                function["arguments"] = mended.pop(index, "")
        ends = [{"index": index, "function": {"arguments": text}} for index, text in mended.items()]
        if ends:
            delta.tool_calls = [*ends, *delta.tool_calls]

    def _take(self, place: str | int, piece: str, mended: dict[str | int, str]) -> None:
        if not piece:
            return
        self._written.append(piece)
        if place != self._place:
            self._release(mended)
            self._place = place
            self._before = ""
        text = self._before + self._held + piece
        start = len(self._before)
        end = len(text)
        kept = []
        for match in self._spelled.finditer(text, start, partial=True):
            if match.partial:
                end = match.start()
                break
            kept.append(text[start : match.start()])
            start = match.end()
        kept.append(text[start:end])
        self._before = text[:end][-_CONTEXT_CHARS:]
        self._held = text[end:]
        mended[place] = mended.get(place, "") + "".join(kept).replace(self._mark, "")

    def _release(self, mended: dict[str | int, str]) -> None:
        if self._held:
            mended[self._place] = mended.get(self._place, "") + self._held
            self._held = ""

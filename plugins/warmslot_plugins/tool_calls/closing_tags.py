"""Ending a tagged value at a `</parameter>` that shares its line.

The server ends one only at a tag on a line of its own. Until then it takes all that follows for the value, further
parameters and calls too. Its grammar then asks again for what it has missed, and does not let the reply end.
"""

import json
import re

import pydantic_core

from warmslot.plugin import JSON, BufferingWatcher, Delta, Request, Stop
from warmslot_plugins.tool_calls import formats

REASON = "value_closed"

_TAG = "</parameter>"
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>]+)>\n?(.*?)(?:\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))|\Z)", re.DOTALL
)
_NEXT_CALL = re.compile(r"\s*</function>\s*</tool_call>\s*<tool_call>\s*<function=([^<>]+)>")
_CALL_END = re.compile(r"\s*</function>")
_BETWEEN_CALLS = "</function></tool_call><tool_call><function="


class ValueCloser(BufferingWatcher):
    """Holds a call back from such a tag on, and reads the rest of it again once it has ended."""

    def __init__(self, request: Request, tools: formats.Tools) -> None:
        self._request = request
        self._tools = tools
        self._added = 0
        """Calls that were found inside values, by which later ones move up."""
        self._index = -1
        self._name = ""
        self._sent: list[str] = []
        self._held = ""
        self._has_run_on = False
        self._read_length = 0
        self._is_over = False

    def __call__(self, delta: Delta) -> Stop | None:
        pieces: list[JSON] = []
        for piece in delta.tool_calls:
            if piece["index"] != self._index:
                pieces += self._end_call()
                self._index = piece["index"]
            pieces += self._feed(piece)
        # Reading at each token would take quadratic time over a long value.
        if self._has_run_on and (delta.finish_reason or len(self._held) > self._read_length * 1.02):
            self._read_length = len(self._held)
            _, self._is_over = self._read()
        if delta.finish_reason:
            if self._is_over:
                delta.finish_reason = "tool_calls"
            pieces += self._end_call(is_cut=delta.finish_reason == "length")
        delta.tool_calls = pieces
        return Stop(REASON) if self._is_over else None

    def _feed(self, piece: JSON) -> list[JSON]:
        function = piece.get("function", {})
        self._name += function.get("name") or ""
        self._held += function.get("arguments") or ""
        if self._has_run_on:
            return []
        start, self._has_run_on = self._possible_tag()
        text = self._held[:start]
        self._held = self._held[start:]
        self._sent.append(text)
        return [piece | {"index": self._index + self._added, "function": function | {"arguments": text}}]

    def _possible_tag(self) -> tuple[int, bool]:
        """Where a tag that ends a value may start, and whether it is known to.

        A value may also just quote the tag, so only one of the function's parameters or the call's end may follow.
        """
        for bracket in re.finditer("</|<$", self._held):
            start = bracket.start()
            tail = self._held[start:]
            if not _TAG.startswith(tail[: len(_TAG)]):
                continue
            names = self._tools.get(self._name, {}).get("properties") or ()
            sequels = [r"</function>\n</tool_call>", *(f"<parameter={name}>" for name in names)]
            endings = tuple(_TAG + gap + sequel for gap in (r"\n", "") for sequel in sequels)
            if any(ending.startswith(tail) and ending != tail for ending in endings):
                return start, False
            if tail.startswith(endings):
                *_, value = _partial("".join(self._sent) + self._held[:start]).values()
                if isinstance(value, str):  # Inside an array or an object, the tag is in quotes.
                    return start, True
        return len(self._held), False

    def _end_call(self, *, is_cut: bool = False) -> list[JSON]:
        pieces = []
        rest = self._held
        if self._has_run_on and not is_cut:
            (first_call, *others), _ = self._read()
            # What has been sent stops inside the value, so this closes the string first.
            rest = '"' + "".join(f",{_dumps(name)}:{_dumps(value)}" for name, value in first_call[1].items()) + "}"
            self._request.report_repair(REASON, f"tool_calls[{self._index + self._added}]")
            for number, (name, arguments) in enumerate(others, start=1):
                pieces.append(formats.piece(self._index + self._added + number, name, _dumps(arguments)))
        first = [{"index": self._index + self._added, "function": {"arguments": rest}}] if rest else []
        self._added += len(pieces)
        self._name = self._held = ""
        self._sent = []
        self._has_run_on = False
        self._read_length = 0
        return first + pieces

    def _read(self) -> tuple[list[tuple[str, JSON]], bool]:
        """The rest of this call and any after it, and whether the model has since written only what it was made to."""
        sent = "".join(self._sent)
        known = _partial(sent).keys()
        swallowed, *later = _partial('{"":"' + self._held).items()
        text = swallowed[1].removeprefix(_TAG)
        for name, value in later:
            text += f"\n{_TAG}\n<parameter={name}>\n{value if isinstance(value, str) else _dumps(value)}"

        calls: list[tuple[str, JSON]] = [(self._name, {})]
        place = 0
        while True:
            function, arguments = calls[-1]
            if parameter := _PARAMETER.match(text, place):
                name = parameter[1]
                value = formats.typed(parameter[2], name, self._tools.get(function, {}))
                if name in arguments or (len(calls) == 1 and name in known):
                    # The grammar has asked again. A model that repeats itself may still have more to say.
                    if not str(arguments.get(name, "")).startswith(parameter[2]):
                        return calls, True
                else:
                    arguments[name] = value
                place = parameter.end()
            elif (call := _NEXT_CALL.match(text, place)) and call[1] in self._tools:
                calls.append((call[1], {}))
                place = call.end()
            else:
                rest = "".join(text[place:].split())
                may_go_on = _BETWEEN_CALLS.startswith(rest) or re.fullmatch(rf"{_BETWEEN_CALLS}[^<>]*", rest)
                return calls, bool(_CALL_END.match(text, place)) and not may_go_on


def _partial(text: str) -> JSON:
    return pydantic_core.from_json(text, allow_partial="trailing-strings")  # type: ignore[no-any-return]


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

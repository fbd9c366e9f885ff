"""The events of a response's stream, made from its output items."""

from collections.abc import Sequence
from typing import NamedTuple

from warmslot.api.dialects.blocks import named_event
from warmslot.plugin import JSON


class _Form(NamedTuple):
    """How one kind of item is streamed."""

    field: str
    """Where the item holds what the model wrote."""

    text_event: str

    part_event: str = ""
    """Empty if that field is the text itself, and not a list of parts."""


_MESSAGE = _Form("content", "output_text", "content_part")
_SUMMARY = _Form("summary", "reasoning_summary_text", "reasoning_summary_part")
_CUSTOM = _Form("input", "custom_tool_call_input")
_FORMS = {
    "message": _MESSAGE,
    "reasoning": _Form("content", "reasoning_text", "content_part"),
    "function_call": _Form("arguments", "function_call_arguments"),
    "custom_tool_call": _CUSTOM,
}


class Events:
    """One item is open at a time. Those of other kinds than the above have no events but their first and last."""

    def __init__(self, skipped: int = 0) -> None:
        """The first `skipped` events are counted, but not written."""
        self.timings: JSON = {}
        """A field for the pieces that follow, if llama-server has sent one."""
        self._skipped = skipped
        self._sequence = -1
        self._index = -1
        self._form: _Form | None = None
        self._place: JSON = {}

    def event(self, kind: str, fields: JSON) -> bytes:
        self._sequence += 1
        if self._sequence < self._skipped:
            return b""
        return named_event({"type": kind, "sequence_number": self._sequence, **fields})

    def status(self, kind: str, response: JSON, **fields: object) -> bytes:
        return self.event(f"response.{kind}", {"response": response, **fields})

    def opening(self, item: JSON) -> bytes:
        """The item is sent without what the model has written of it."""
        self._index += 1
        is_summary = item["type"] == "reasoning" and "content" not in item
        self._form = form = _SUMMARY if is_summary else _FORMS.get(item["type"])
        self._place = {"item_id": item["id"], "output_index": self._index}
        blank = item | {"status": "in_progress"} if "status" in item else item
        if not form:
            return self._about_item("added", blank)
        if not form.part_event:
            return self._about_item("added", blank | {form.field: ""})
        self._place[f"{form.field}_index"] = 0
        part = item[form.field][0] | {"text": ""} | self._logprobs([])
        data = self._about_item("added", blank | {form.field: []})
        return data + self._about_text(f"{form.part_event}.added", {"part": part})

    def piece(self, text: str, logprobs: Sequence[JSON]) -> bytes:
        # Free text can't be told from its JSON wrapping until the call is whole.
        return self._delta(text, logprobs) if self._form is not _CUSTOM else b""

    def closing(self, item: JSON) -> bytes:
        form = self._form
        data = self._delta(item["input"], []) if form is _CUSTOM else b""
        if form and form.part_event:
            part = item[form.field][0]
            whole = {"text": part["text"]} | self._logprobs(part.get("logprobs", []))
            data += self._about_text(f"{form.text_event}.done", whole)
            data += self._about_text(f"{form.part_event}.done", {"part": part})
        elif form:
            name = {} if form is _CUSTOM else {"name": item["name"]}
            data += self._about_text(f"{form.text_event}.done", name | {form.field: item[form.field]})
        return data + self._about_item("done", item)

    def whole(self, item: JSON) -> bytes:
        """All the events of an item that is finished."""
        data = self.opening(item)
        if form := self._form:
            part = item[form.field][0] if form.part_event else {"text": item[form.field]}
            data += self.piece(part["text"], part.get("logprobs", []))
        return data + self.closing(item)

    def _delta(self, text: str, logprobs: Sequence[JSON]) -> bytes:
        if not self._form:
            return b""
        return self._about_text(
            f"{self._form.text_event}.delta", {"delta": text, **self._logprobs(logprobs), **self.timings}
        )

    def _logprobs(self, logprobs: Sequence[JSON]) -> JSON:
        return {"logprobs": logprobs} if self._form is _MESSAGE else {}

    def _about_item(self, kind: str, item: JSON) -> bytes:
        return self.event(f"response.output_item.{kind}", {"output_index": self._index, "item": item})

    def _about_text(self, kind: str, fields: JSON) -> bytes:
        return self.event(f"response.{kind}", self._place | fields)

"""Images as a client sends them, and the tags and markers by which its text calls for them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from warmslot.plugin import JSON
from warmslot_plugins.images import clips
from warmslot_plugins.images.errors import invalid

MARKER = "<__media__>"
_TAG = r"\[img-\d{1,18}\]"
_ID = re.compile(r"\d{1,18}", re.ASCII)


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """An image or a clip as the client sent it."""

    part: str
    data: str
    clip: clips.Kind | None = None

    @classmethod
    def of(cls, part: str, data: Any) -> Self:
        if not isinstance(data, str) or not data:
            raise invalid(part, "must hold an image, as base64, a data URI or an http(s) URL")
        return cls(part, data)


class Sent:
    """The images that came beside the text, and which of them it has called for."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0
        self._by_id: dict[int, Source] | None = None
        self._unnamed: dict[Source, int] = {}
        self._in_order: list[Source] = []
        self._in_order_part = ""

    @property
    def pattern(self) -> re.Pattern[str] | None:
        """Tags and markers are ordinary text in a request that lacks their field."""
        kinds = []
        if self._by_id is not None:
            kinds.append(_TAG)
        if self._in_order_part:
            kinds.append(MARKER)
        return re.compile(f"({'|'.join(kinds)})", re.ASCII) if kinds else None

    def take_image_data(self, holder: JSON, within: str = "") -> list[Source]:
        entries = holder.pop("image_data", None)
        if entries is None:
            return []
        found: dict[int, Source] = {}
        for index, (part, entry) in enumerate(self._members(entries, f"{within}image_data")):
            if not isinstance(entry, dict):
                raise invalid(part, "must be an object with `id` and `data`")
            identity = str(entry.get("id", index))
            if not _ID.fullmatch(identity):
                raise invalid(f"{part}.id", "must be a whole number, 0 or more")
            if int(identity) in found:
                raise invalid(f"{part}.id", f"repeats the id {identity}")
            found[int(identity)] = Source.of(f"{part}.data", entry.get("data"))
        self._by_id = self._by_id or {}
        self._by_id |= found
        self._unnamed |= {source: identity for identity, source in found.items()}
        return list(found.values())

    def take_multimodal_data(self, holder: JSON, within: str = "") -> list[Source]:
        entries = holder.pop("multimodal_data", None)
        if not entries:
            return []
        if self._in_order_part:
            raise invalid("multimodal_data", "is given both in `prompt` and beside it")
        self._in_order_part = f"{within}multimodal_data"
        self._in_order = [Source.of(*member) for member in self._members(entries, self._in_order_part)]
        return list(self._in_order)

    def calls_for_any(self, text: str) -> bool:
        pattern = self.pattern
        return bool(pattern and pattern.search(text))

    def split(self, text: str, part: str) -> Iterator[str | Source]:
        """The text's pieces and images in their order."""
        pattern = self.pattern
        pieces = pattern.split(text, self._limit + 1) if pattern else [text]
        for index, piece in enumerate(pieces):
            if index % 2:
                yield self._called_for(piece, part)
            elif piece:
                yield piece

    def place(self, source: Source) -> Source:
        self._count += 1
        if self._count > self._limit:
            raise invalid(source.part, f"is past the limit of {self._limit} images in a request")
        self._unnamed.pop(source, None)
        if source in self._in_order:
            self._in_order.remove(source)
        return source

    def left_out(self) -> list[int]:
        # Markers have no names, so there is no telling which image was meant to go.
        if self._in_order:
            raise invalid(self._in_order_part, f"has more entries than the prompt has {MARKER} markers")
        return list(self._unnamed.values())

    def _called_for(self, tag: str, part: str) -> Source:
        if tag == MARKER:
            if not self._in_order:
                raise invalid(part, f"has more {MARKER} markers than `{self._in_order_part}` has entries")
            return self.place(self._in_order[0])
        identity = int(tag.removeprefix("[img-").removesuffix("]"))
        source = (self._by_id or {}).get(identity)
        if not source:
            raise invalid(part, f"has the tag {tag}, and `image_data` has no image with the id {identity}")
        return self.place(source)

    def _members(self, entries: Any, part: str) -> list[tuple[str, Any]]:
        if not isinstance(entries, list):
            raise invalid(part, "must be an array")
        if len(entries) > self._limit:
            raise invalid(part, f"has {len(entries)} entries, and the limit is {self._limit}")
        return [(f"{part}[{index}]", entry) for index, entry in enumerate(entries)]

"""Turning every way to send an image into the two that llama-server takes.

A chat ends up with `image_url` parts, and a completion with `prompt_string` and `multimodal_data`. A chat's clips end
up as the `data` of `input_audio` and `input_video` parts.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warmslot.plugin import JSON, Message, Request, attachments, text_of
from warmslot_plugins.images import clips
from warmslot_plugins.images.errors import ImageError, invalid
from warmslot_plugins.images.history import KINDS, SEEN

MARKER = "<__media__>"
_FIELDS = ("image_data", "multimodal_data")
_TAG = r"\[img-\d{1,18}\]"
_ID = re.compile(r"\d{1,18}", re.ASCII)
_URL = re.compile(r"\s*(?!data:)[a-z]{1,16}:", re.IGNORECASE)


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """An image or a clip as the client sent it."""

    part: str
    data: str
    clip: clips.Kind | None = None


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the request's body a prepared image belongs."""

    source: Source
    holder: Any
    key: str | int

    message: int | None = None
    """In a chat, the index of the message that holds it."""

    is_bare: bool = False
    """Whether it takes base64 alone, and no data URI."""

    def fill(self, data: str) -> None:
        self.holder[self.key] = data


def is_url(data: str) -> bool:
    return bool(_URL.match(data))


def has_images(request: Request, messages: Sequence[Message] | None = None) -> bool:
    """Beside the text, or in these of its messages. A video counts, as the model sees its frames."""
    body = request.body
    if body.get("image_data") or _has_more_than_audio(body):
        return True
    if request.kind == "completion":
        return isinstance(body["prompt"], dict) and _has_more_than_audio(body["prompt"])
    messages = request.messages if messages is None else messages
    has_own = any(message.get("image_data") for message in messages)
    return has_own or any(one.part["type"] in SEEN for one in attachments(messages))


def _has_more_than_audio(holder: JSON) -> bool:
    media = holder.get("multimodal_data") or []
    return not isinstance(media, list) or any(
        not isinstance(one, str) or clips.kind_of(one) != "audio" for one in media
    )


def has_new_images(request: Request) -> bool:
    """Whether the user has just attached one."""
    last = request.messages[-1] if request.messages else {}
    is_attached = any(one.is_new and one.part["type"] in SEEN for one in attachments(request.messages))
    return is_attached or has_images(request, ()) or (last.get("role") == "user" and bool(last.get("image_data")))


def gather(request: Request, limit: int) -> list[Place]:
    """Rewrite the request, and return the places of its images, at most `limit`."""
    if request.kind == "chat" and request.body.keys().isdisjoint(_FIELDS) and not _not_plain(request.messages):
        return []
    sent = _Sent(limit)
    places = _gather_chat(request, sent) if request.kind == "chat" else _gather_completion(request.body, sent)
    if left_out := sent.left_out():
        request.notes["images_left_out"] = left_out
    return places


def gather_native(request: Request, limit: int) -> list[Place]:
    """As `gather`, but only what is in a form that llama-server reads by itself."""
    sent = _Sent(limit)
    places = [
        _own_place(one.part, one.place, sent) for one in attachments(request.messages) if one.part["type"] in KINDS
    ]
    prompt = request.body.get("prompt")
    if request.kind == "completion" and isinstance(prompt, dict):
        media = prompt.get("multimodal_data") or []
        for index, data in enumerate(media):
            source = sent.place(_source(f"prompt.multimodal_data[{index}]", data))
            places.append(_native_place(source, media, index))
    return places


def gather_pooling(body: JSON, limit: int) -> list[Place]:
    """The places of the images in inputs to embed, and of those that a decision is about."""
    places = []
    for number, one in enumerate(body["input"] if isinstance(body.get("input"), list) else []):
        media = (one.get("multimodal_data") or []) if isinstance(one, dict) else []
        for index, data in enumerate(media):
            places.append(_native_place(_source(f"input[{number}].multimodal_data[{index}]", data), media, index))
    for index, data in enumerate(body["images"] if isinstance(body.get("images"), list) else []):
        source = _source(f"images[{index}]", data)
        if clips.kind_of(source.data.partition(",")[2]) == "audio":
            places.append(Place(replace(source, clip="audio"), {}, index))  # Only measured: it must stay a data URI.
        else:
            places.append(Place(source, body["images"], index))
    if len(places) > limit:
        raise invalid(places[limit].source.part, f"is past the limit of {limit} images in a request")
    return places


class _Sent:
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
        kinds = [_TAG] * (self._by_id is not None) + [MARKER] * bool(self._in_order_part)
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
            found[int(identity)] = _source(f"{part}.data", entry.get("data"))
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
        self._in_order = [_source(*member) for member in self._members(entries, self._in_order_part)]
        return list(self._in_order)

    def calls_for_any(self, text: str) -> bool:
        pattern = self.pattern
        return bool(pattern and pattern.search(text))

    def split(self, text: str, part: str) -> Iterator[str | Source]:
        """The text's pieces and images in their order."""
        pieces = pattern.split(text, self._limit + 1) if (pattern := self.pattern) else [text]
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
        source = (self._by_id or {}).get(identity := int(tag[5:-1]))
        if not source:
            raise invalid(part, f"has the tag {tag}, and `image_data` has no image with the id {identity}")
        return self.place(source)

    def _members(self, entries: Any, part: str) -> list[tuple[str, Any]]:
        if not isinstance(entries, list):
            raise invalid(part, "must be an array")
        if len(entries) > self._limit:
            raise invalid(part, f"has {len(entries)} entries, and the limit is {self._limit}")
        return [(f"{part}[{index}]", entry) for index, entry in enumerate(entries)]


def _gather_completion(body: JSON, sent: _Sent) -> list[Place]:
    prompt = body["prompt"]
    sources = sent.take_multimodal_data(prompt, "prompt.") if isinstance(prompt, dict) else []
    sources += sent.take_multimodal_data(body) + sent.take_image_data(body)
    text = prompt["prompt_string"] if isinstance(prompt, dict) else prompt
    if not isinstance(text, str):
        if sources:
            raise invalid("prompt", "holds token ids, which llama-server can't mix with images")
        return []
    pieces = list(sent.split(text, "prompt")) if sent.calls_for_any(text) else [*map(sent.place, sources), text]
    placed = [piece for piece in pieces if isinstance(piece, Source)]
    if not placed:
        return []
    if any(isinstance(piece, str) and MARKER in piece for piece in pieces):
        raise invalid("prompt", f"has a {MARKER} marker, and there is no `multimodal_data`")
    data = [source.data for source in placed]
    marked = "".join(piece if isinstance(piece, str) else MARKER for piece in pieces)
    body["prompt"] = {"prompt_string": marked, "multimodal_data": data}
    return [_native_place(source, data, index) for index, source in enumerate(placed)]


def _native_place(source: Source, holder: list[str], index: int) -> Place:
    return Place(replace(source, clip=clips.kind_of(source.data)), holder, index, is_bare=True)


def _gather_chat(request: Request, sent: _Sent) -> list[Place]:
    messages = request.messages
    places = [_own_place(one.part, one.place, sent) for one in attachments(messages) if one.part["type"] in KINDS]
    shared = sent.take_multimodal_data(request.body) + sent.take_image_data(request.body)
    # The first question, not the last: sent again on each turn, they then stay where the slot has them.
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    is_tagged = bool(shared) and any(sent.calls_for_any(text_of(message)) for message in messages)
    for index, message in enumerate(messages):
        own = sent.take_image_data(message, f"messages[{index}].") if "image_data" in message else []
        if not sent.pattern:
            continue
        has_tags = sent.calls_for_any(text_of(message))
        leading = (shared if message is first and not is_tagged else []) + ([] if has_tags else own)
        if has_tags or leading:
            places += _spread(message, f"messages[{index}].content", leading, sent)
    indexes = {
        id(one.part.get(one.part["type"])): index
        for index, message in enumerate(messages)
        for one in attachments([message])
    }
    return [replace(place, message=indexes.get(id(place.holder))) for place in places]


def _spread(message: Message, name: str, leading: list[Source], sent: _Sent) -> list[Place]:
    content = message.get("content") or ""
    pieces: list[str | Source | JSON] = [*map(sent.place, leading)]
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        pieces += sent.split(part["text"], name) if part["type"] == "text" else [part]
    places = []
    parts = message["content"] = []
    for piece in pieces:
        if isinstance(piece, Source):
            places.append(Place(piece, image := {"url": piece.data}, "url"))
            parts.append({"type": "image_url", "image_url": image})
        else:
            parts.append({"type": "text", "text": piece} if isinstance(piece, str) else piece)
    return places


def _own_place(part: JSON, name: str, sent: _Sent) -> Place:
    if part["type"] != "image_url":
        return _clip_place(part, f"{name}.{part['type']}", sent)
    value = part.get("image_url")
    source = _source(f"{name}.image_url", value.get("url") if isinstance(value, dict) else value)
    image = part["image_url"] = {"url": source.data}
    return Place(sent.place(source), image, "url")


def _clip_place(part: JSON, name: str, sent: _Sent) -> Place:
    kind: clips.Kind = "audio" if part["type"] == "input_audio" else "video"
    value = part.pop(part["type"], None)
    data = value.get("data") or value.get("url") if isinstance(value, dict) else value
    if not isinstance(data, str) or not data:
        raise ImageError(f"must hold {kind}, as base64, a data URI or an http(s) URL", f"invalid_{kind}").at(name)
    source = Source(name, data, kind)
    if is_url(data):
        if not data.lstrip().lower().startswith("http"):
            raise ImageError("takes http and https, not a URL of another kind", "image_url_refused").at(name)
        sent.place(source)  # The body's limit bounds the other clips, but not the number of downloads.
    # Made anew, so that no `url` is left for the server to fetch. Older builds want a format, and ignore which.
    clip = {"data": data, "format": "wav"} if kind == "audio" else {"data": data}
    part |= {"type": f"input_{kind}", f"input_{kind}": clip}
    return Place(source, clip, "data")


def _not_plain(messages: list[Message]) -> list[Message]:
    return [message for message in messages if type(message.get("content")) is list or "image_data" in message]


def _source(part: str, data: Any) -> Source:
    if not isinstance(data, str) or not data:
        raise invalid(part, "must hold an image, as base64, a data URI or an http(s) URL")
    return Source(part, data)

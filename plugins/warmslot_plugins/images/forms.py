"""Turning every way to send an image into the two that llama-server takes.

A chat ends up with `image_url` parts, and a completion with `prompt_string` and `multimodal_data`. A chat's clips end
up as the `data` of `input_audio` and `input_video` parts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from warmslot.plugin import JSON, Message, Request, attachments, text_of
from warmslot_plugins.images import clips
from warmslot_plugins.images.errors import ImageError, invalid
from warmslot_plugins.images.history import KINDS, SEEN
from warmslot_plugins.images.sources import MARKER, Sent, Source

_FIELDS = ("image_data", "multimodal_data")
_URL = re.compile(r"\s*(?!data:)[a-z]{1,16}:", re.IGNORECASE)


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
    if request.kind == "chat" and request.body.keys().isdisjoint(_FIELDS) and _is_plain(request.messages):
        return []
    sent = Sent(limit)
    places = _gather_chat(request, sent) if request.kind == "chat" else _gather_completion(request.body, sent)
    left_out = sent.left_out()
    if left_out:
        request.notes["images_left_out"] = left_out
    return places


def gather_native(request: Request, limit: int) -> list[Place]:
    """As `gather`, but only what is in a form that llama-server reads by itself."""
    sent = Sent(limit)
    places = _own_places(request.messages, sent)
    prompt = request.body.get("prompt")
    if request.kind == "completion" and isinstance(prompt, dict):
        media = prompt.get("multimodal_data") or []
        for index, data in enumerate(media):
            source = sent.place(Source.of(f"prompt.multimodal_data[{index}]", data))
            places.append(_native_place(source, media, index))
    return places


def gather_pooling(body: JSON, limit: int) -> list[Place]:
    """The places of the images in inputs to embed, and of those that a decision is about."""
    places = []
    for number, one in enumerate(_listed(body, "input")):
        media = (one.get("multimodal_data") or []) if isinstance(one, dict) else []
        for index, data in enumerate(media):
            places.append(_native_place(Source.of(f"input[{number}].multimodal_data[{index}]", data), media, index))
    for index, data in enumerate(_listed(body, "images")):
        source = Source.of(f"images[{index}]", data)
        if clips.kind_of(source.data.partition(",")[2]) == "audio":
            places.append(Place(replace(source, clip="audio"), {}, index))  # Only measured: it must stay a data URI.
        else:
            places.append(Place(source, body["images"], index))
    if len(places) > limit:
        raise invalid(places[limit].source.part, f"is past the limit of {limit} images in a request")
    return places


def _gather_completion(body: JSON, sent: Sent) -> list[Place]:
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


def _gather_chat(request: Request, sent: Sent) -> list[Place]:
    messages = request.messages
    places = _own_places(messages, sent)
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


def _spread(message: Message, name: str, leading: list[Source], sent: Sent) -> list[Place]:
    content = message.get("content") or ""
    pieces: list[str | Source | JSON] = [*map(sent.place, leading)]
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        pieces += sent.split(part["text"], name) if part["type"] == "text" else [part]
    places = []
    parts = message["content"] = []
    for piece in pieces:
        if isinstance(piece, Source):
            image = {"url": piece.data}
            places.append(Place(piece, image, "url"))
            parts.append({"type": "image_url", "image_url": image})
        else:
            parts.append({"type": "text", "text": piece} if isinstance(piece, str) else piece)
    return places


def _own_places(messages: list[Message], sent: Sent) -> list[Place]:
    return [_own_place(one.part, one.place, sent) for one in attachments(messages) if one.part["type"] in KINDS]


def _own_place(part: JSON, name: str, sent: Sent) -> Place:
    if part["type"] != "image_url":
        return _clip_place(part, f"{name}.{part['type']}", sent)
    value = part.get("image_url")
    source = Source.of(f"{name}.image_url", value.get("url") if isinstance(value, dict) else value)
    image = part["image_url"] = {"url": source.data}
    return Place(sent.place(source), image, "url")


def _clip_place(part: JSON, name: str, sent: Sent) -> Place:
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


def _is_plain(messages: list[Message]) -> bool:
    return not any(isinstance(message.get("content"), list) or "image_data" in message for message in messages)


def _listed(body: JSON, field: str) -> list[Any]:
    value = body.get(field)
    return value if isinstance(value, list) else []

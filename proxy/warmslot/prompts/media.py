"""Images, audio and video in a prompt's text.

A server marks their places with a random string, the same for all of them. In Warmslot's texts each stands
as a tag that names its content, so that two images under the same words never look alike.
"""

import re
from typing import Any, Self

import orjson
import xxhash

from warmslot.errors import RequestError
from warmslot.plugin import JSON, Message, Picture, Request, attachments
from warmslot.prefix.media import TAG, WEIGHT, tag

PUBLIC_MARKER = "<__media__>"
_RANDOM_MARKER = re.compile(r"<__media_[0-9A-Za-z]{16,}__>")
_FETCHED = re.compile(r"http|file:")
"""What llama-server takes for the start of a URL. No media file starts so in base64."""

# Rendering does not look at the data, so it is spared the real thing.
_STAND_INS: dict[str, JSON] = {
    "image_url": {"url": "data:image/png;base64,AA=="},
    "input_audio": {"data": "AA==", "format": "wav"},
    "input_video": {"data": "AA=="},
    "video_url": {"url": "AA=="},
}


class Media:
    """The media of one request, in order."""

    def __init__(self, payloads: list[object]) -> None:
        self.tags = list(map(_tag, payloads))
        self._payloads = dict(zip(self.tags, payloads, strict=True))

    @classmethod
    def of(cls, body: JSON) -> Self:
        if "messages" in body:
            return cls([_payload(part) for part in _parts(body["messages"]) if part["type"] in _STAND_INS])
        prompt = body.get("prompt")
        return cls(prompt.get("multimodal_data") or [] if isinstance(prompt, dict) else [])

    def tagged(self, text: str, marker: str) -> str:
        """The server's text, with a tag for each marker."""
        if not self.tags:
            return text
        theirs = None if marker in text else _RANDOM_MARKER.search(text)
        if theirs:
            marker = theirs[0]  # A server that we did not start chooses its own.
        first, *rest = text.split(marker, len(self.tags))
        return first + "".join(one + after for one, after in zip(self.tags, rest, strict=False))

    def marked(self, text: str, marker: str) -> str:
        """Our text, with the server's marker for each tag."""
        if not self.tags:
            return text
        return TAG.sub(lambda found: marker if found[0] in self._payloads else found[0], text)

    def found_in(self, text: str) -> list[str]:
        """The tags of a text, less any that a client merely wrote."""
        return [one for one in TAG.findall(text) if one in self._payloads] if self.tags else []

    def weighted(self, text: str) -> bytes:
        if self.tags:
            text = TAG.sub(lambda found: found[0] + WEIGHT.decode() * (found[0] in self._payloads), text)
        return text.encode()

    def native_prompt(self, text: str, marker: str) -> str | JSON:
        """Our text as the `prompt` of a raw completion."""
        found = self.found_in(text)
        if not found:
            return text
        data = [_bare(self._payloads[one]) for one in found]
        return {"prompt_string": self.marked(text, marker), "multimodal_data": data}


def with_marker(body: JSON, marker: str) -> JSON:
    """A raw prompt, or inputs to embed, with a server's own marker in place of the one that clients write."""

    def marked(prompt: Any) -> Any:
        if not (isinstance(prompt, dict) and prompt.get("multimodal_data")):
            return prompt
        return prompt | {"prompt_string": prompt["prompt_string"].replace(PUBLIC_MARKER, marker)}

    if isinstance(body.get("input"), list):
        body = body | {"input": list(map(marked, body["input"]))}
    return body | {"prompt": marked(body["prompt"])} if "prompt" in body else body


def refuse_urls(request: Request) -> None:
    """llama-server would fetch any address for a client, those of our own network too."""
    for attachment in attachments(request.messages):
        media = attachment.part.get(attachment.part["type"])
        sources = (media.get("url"), media.get("data")) if isinstance(media, dict) else (media,)
        if any(isinstance(source, str) and _FETCHED.match(source) for source in sources):
            message = f"`{attachment.place}` is a URL, which only the `images` plugin fetches: send a data URI."
            raise RequestError(message, code="image_url_refused", param=attachment.place)


def with_stand_ins(messages: list[Message]) -> list[Message]:
    def light(part: JSON) -> JSON:
        kind = part["type"]
        return {"type": kind, kind: _STAND_INS[kind]} if kind in _STAND_INS else part

    return [
        {**message, "content": [light(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _tag(payload: object) -> str:
    if isinstance(payload, Picture):
        return tag(payload.digest, payload.size)
    return tag(xxhash.xxh3_128_hexdigest(orjson.dumps(payload)))


def _bare(payload: object) -> object:
    """The native form takes no data URI."""
    return payload[payload.find(",", 0, 256) + 1 :] if isinstance(payload, str) else payload


def _parts(messages: list[Message]) -> list[JSON]:
    return [part for message in messages if type(message.get("content")) is list for part in message["content"]]


def _payload(part: JSON) -> object:
    value = part.get(part["type"])
    if not isinstance(value, dict):
        return value
    # Of a clip that has both, the server reads the `data`.
    return value.get("url") if part["type"] == "image_url" else value.get("data") or value.get("url")

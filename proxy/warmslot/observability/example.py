"""A first request, for the start-up message and the pages."""

import shlex
from dataclasses import dataclass

import orjson

from warmslot.plugin import JSON

_CALLS: dict[str, tuple[str, JSON]] = {
    "text": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embeddings": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "Water?", "documents": ["A river", "A bridge"]}),
}


@dataclass(frozen=True)
class Example:
    url: str

    model: str
    """With none, the default model answers."""

    output: str
    needs_key: bool

    @property
    def command(self) -> str:
        path, fields = _CALLS[self.output]
        body = {"model": self.model} | fields if self.model else fields
        key = ' -H "Authorization: Bearer $KEY"' if self.needs_key else ""
        target = shlex.quote(f"{self.url}/v1/{path}")
        data = shlex.quote(orjson.dumps(body).decode())
        return f"curl {target} -H 'Content-Type: application/json'{key} -d {data}"

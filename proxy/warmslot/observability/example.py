"""A first request, for the start-up message and the empty status page."""

import shlex

import orjson

from warmslot.plugin import JSON

_CALLS: dict[str, tuple[str, JSON]] = {
    "text": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embeddings": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "Water?", "documents": ["A river", "A bridge"]}),
}


def example_request(url: str, model: str, *, needs_key: bool, output: str = "text") -> str:
    path, fields = _CALLS[output]
    body = {"model": model} | fields
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    target = shlex.quote(f"{url}/v1/{path}")
    data = shlex.quote(orjson.dumps(body).decode())
    return f"curl {target} -H 'Content-Type: application/json'{key} -d {data}"

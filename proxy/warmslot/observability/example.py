"""A first request, for the start-up message and the empty status page."""

import shlex

import orjson


def example_request(url: str, model: str, *, needs_key: bool) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}]}
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    target, data = shlex.quote(f"{url}/v1/chat/completions"), shlex.quote(orjson.dumps(body).decode())
    return f"curl {target} -H 'Content-Type: application/json'{key} -d {data}"

"""Asking for a schema or a call in each of the four APIs, and reading the answers alike."""

import json
from dataclasses import dataclass, field

APIS = ("chat", "responses", "messages", "ollama")
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "ollama": "/api/chat",
}


@dataclass
class Answer:
    status: int
    ending: str = "error"
    """Or `normal`, or `limit`."""
    error: str = ""
    content: str = ""
    arguments: list = field(default_factory=list)
    """Of each call, as text."""
    notes: dict = field(default_factory=dict)


def body_for(api, question, *, schema=None, tool=None, strict=True, one_call=False, limit=300, **sampling):
    """`tool` is the schema of a function named `save`. Messages' and Ollama's formats are always strict."""
    messages = [{"role": "user", "content": question}]
    function = {"name": "save", "parameters": tool, "strict": strict}
    tools = [{"type": "function", "function": function}]
    form = {"name": "answer", "schema": schema, "strict": strict}
    if api == "chat":
        body = {"messages": messages, "max_tokens": limit, **sampling}
        wanted = {"response_format": {"type": "json_schema", "json_schema": form}}
    elif api == "responses":
        body = {"input": messages, "max_output_tokens": limit, "store": False, **sampling}
        wanted = {"text": {"format": {"type": "json_schema", **form}}}
        tools = [{"type": "function", **function}]
    elif api == "messages":
        body = {"messages": messages, "max_tokens": limit, **sampling}
        wanted = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
        tools = [{"name": "save", "input_schema": tool, "strict": strict}]
    else:
        body = {"messages": messages, "options": {"num_predict": limit, **sampling}}
        wanted = {"format": schema}
    if schema:
        body |= wanted
    if tool:
        body["tools"] = tools
    if one_call and api == "messages":
        body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
    elif one_call:
        body["parallel_tool_calls"] = False
    return body


def ask(server, api, body, *, stream, headers=None):
    with server.open(PATHS[api], body | {"stream": stream}, headers) as response:
        return answer_in(api, response.status, response.read())


def post(harness, api, body, reply="OK", *, stream):
    """As `ask`, on the harness."""
    response = harness.post(PATHS[api], {"model": "chat"} | body | {"stream": stream}, reply)
    return answer_in(api, response.status, response.text.encode())


def answer_in(api, status, data):
    answer = Answer(status)
    lines = [line.removeprefix(b"data: ") for line in data.split(b"\n")]
    for event in (json.loads(line) for line in lines if line.startswith(b"{")):
        event = event.get("response", event)
        answer.notes = event.get("warmslot", answer.notes)
        if event.get("error") or event.get("type") == "error":
            answer.error = json.dumps(event)
        else:
            _READERS[api](event, answer)
    assert (answer.ending == "error") == bool(answer.error), lines
    return answer


def _chat(event, answer):
    for choice in event["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        answer.content += message.get("content") or ""
        for call in message.get("tool_calls", ()):
            if "id" in call:
                answer.arguments.append("")
            answer.arguments[call.get("index", -1)] += call["function"].get("arguments", "")
        if choice["finish_reason"]:
            answer.ending = "limit" if choice["finish_reason"] == "length" else "normal"


def _responses(event, answer):
    if event.get("object") == "response" and event["status"] in ("completed", "incomplete"):
        answer.ending = "normal" if event["status"] == "completed" else "limit"
        items = event["output"]
        answer.content = "".join(part["text"] for one in items if one["type"] == "message" for part in one["content"])
        answer.arguments = [item["arguments"] for item in items if item["type"] == "function_call"]


def _messages(event, answer):
    for block in event.get("content", ()):
        answer.content += block.get("text", "")
        if block["type"] == "tool_use":
            answer.arguments.append(json.dumps(block["input"]))
    if event.get("content_block", {}).get("type") == "tool_use":
        answer.arguments.append("")
    delta = event.get("delta", {})
    answer.content += delta.get("text", "")
    if "partial_json" in delta:
        answer.arguments[-1] += delta["partial_json"]
    if reason := event.get("stop_reason") or delta.get("stop_reason"):
        answer.ending = "normal" if reason in ("end_turn", "tool_use") else "limit"


def _ollama(event, answer):
    answer.content += event["message"]["content"]
    answer.arguments += [json.dumps(call["function"]["arguments"]) for call in event["message"].get("tool_calls", ())]
    if event["done"]:
        answer.ending = "limit" if event["done_reason"] == "length" else "normal"


_READERS = {"chat": _chat, "responses": _responses, "messages": _messages, "ollama": _ollama}

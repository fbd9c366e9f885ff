"""An agent's loop, with no pauses. Its client drops reasoning and respells arguments."""

import json

from benchmarks import replies
from benchmarks.contenders import UnableError
from benchmarks.scene import Scene
from benchmarks.workloads.base import TURNS
from warmslot.plugin import JSON

RESULT_TOKENS = 100
CALLS: list[JSON] = [
    {"name": "search", "arguments": {"query": "generators", "limit": 5}},
    {"name": "read_page", "arguments": {"path": "reference/expressions", "line": 240}},
    {"name": "list_links", "arguments": {"section": "yield", "depth": 2}},
]


def tools(scene: Scene) -> None:
    conversation, message = scene.conversation(scene.prose.passage(600)), scene.user(120)
    offered = {"tools": [_tool_for(call) for call in CALLS]}
    for turn in range(1 + TURNS):
        fields = replies.reasoned_call(scene.ruler, scene.prose.passage(60), CALLS[turn % len(CALLS)])
        reply = conversation.send(message, offered | fields)
        if not (reply.get("reasoning_content") and reply.get("tool_calls")):
            raise UnableError("no reasoning and call come back")
        (call,) = reply["tool_calls"]
        conversation.history[-1]["tool_calls"] = [_respelled(call)]
        message = {"role": "tool", "tool_call_id": call["id"], "content": scene.prose.passage(RESULT_TOKENS)}


def _tool_for(call: JSON) -> JSON:
    properties = {name: {"const": value} for name, value in call["arguments"].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call["name"], "description": "", "parameters": parameters}}


def _respelled(call: JSON) -> JSON:
    arguments = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True, separators=(",", ":"))
    return call | {"function": call["function"] | {"arguments": arguments}}

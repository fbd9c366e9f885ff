"""A plugin that keeps each prompt as it was evaluated, and stands in for a model that can search for a tool."""

import hashlib
import json

from warmslot.plugin import BufferingWatcher, ConfigPath, Delta, Plugin, Prompt, Request, Settings, hook, text_of

QUERIES = {"ToolSearch": "select:WebFetch", "tool_search": "spawn_agent web_fetch"}


class WitnessSettings(Settings):
    folder: ConfigPath

    cues: list[str]
    """Questions that are answered with a call, once each."""


class _Call(BufferingWatcher):
    def __init__(self, name: str, cue: str) -> None:
        # Requests are replayed to other endpoints, which must have made the very call that they hold.
        self._id = hashlib.sha256(cue.encode()).hexdigest()[:32]
        self._function = {"name": name, "arguments": json.dumps({"query": QUERIES[name]})}

    def __call__(self, delta: Delta) -> None:
        delta.content = ""
        if delta.finish_reason:
            call = {"index": 0, "id": self._id, "type": "function", "function": self._function}
            delta.tool_calls = [call]
            delta.finish_reason = "tool_calls"


class Witness(Plugin):
    settings: WitnessSettings

    @hook
    def watch_reply(self, request: Request, prompt: Prompt) -> _Call | None:
        (self.settings.folder / f"{request.id}.txt").write_text(prompt.text)
        names = [tool["function"]["name"] for tool in request.body.get("tools") or ()]
        name = next((name for name in QUERIES if name in names), None)
        cue = next((cue for cue in self.settings.cues if cue in text_of(request.messages[-1])), None)
        if not (name and cue):
            return None
        self.settings.cues.remove(cue)
        return _Call(name, cue)

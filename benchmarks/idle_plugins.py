"""What plugins that do nothing cost: the proxy's CPU time with twenty of them, and with none."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.overhead import SIZES, by_turns, metered
from benchmarks.tables import markdown
from warmslot.plugin import JSON

PLUGINS = 20
TURN_HOOKS = ("request_started", "answer_request", "rewrite_request", "rewrite_prompt", "turn_ended", "request_ended")


def source(keyword: str) -> str:
    """A plugin with seven hooks of a turn. One of them gives a watcher, which is called for each chunk."""
    bodies = dict.fromkeys(TURN_HOOKS, "pass") | {"watch_reply": "return lambda delta: None"}
    methods = (f"    @hook\n    {keyword} {name}(self):\n        {body}\n" for name, body in bodies.items())
    return "from warmslot.plugin import Plugin, hook\nclass Idle(Plugin):\n" + "".join(methods)


def report() -> str:
    size, count = SIZES["10 KB"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        settings: dict[str, JSON] = {"None": {}}
        for keyword in ("def", "async def"):
            path = folder / f"{keyword}.py"
            path.write_text(source(keyword))
            settings[f"{PLUGINS}, with `{keyword}`"] = {f"idle{number}": {"path": path} for number in range(PLUGINS)}
        meters = [stack.enter_context(metered(plugins=plugins)) for plugins in settings.values()]
        turns = by_turns(*(partial(meter.request_seconds, meter.history(size), count) for meter in meters))
        chunks = by_turns(*(meter.chunk_seconds for meter in meters))
    rows = [
        [
            name,
            f"{1000 * turn:.2f}",
            f"{1000 * (turn - turns[0]):+.2f}",
            f"{1000 * chunk:.3f}",
            f"{chunk / chunks[0] - 1:+.1%}",
        ]
        for name, turn, chunk in zip(settings, turns, chunks, strict=True)
    ]
    return markdown(["Plugins", "A warm turn, ms", "Added, ms", "A streamed chunk, ms", "Added"], rows)

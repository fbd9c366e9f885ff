"""What plugins that do nothing cost: the proxy's CPU time with twenty of them, and with none."""

import contextlib
import operator
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.overhead import SIZES, metered
from benchmarks.tables import markdown
from warmslot.plugin import JSON

PLUGINS = 20
ROUNDS = 21
TURNS = 30
TURN_HOOKS = ("request_started", "answer_request", "rewrite_request", "rewrite_prompt", "turn_ended", "request_ended")


def source(keyword: str) -> str:
    """A plugin with seven hooks of a turn. One of them gives a watcher, which is called for each chunk."""
    bodies = dict.fromkeys(TURN_HOOKS, "pass") | {"watch_reply": "return lambda delta: None"}
    methods = (f"    @hook\n    {keyword} {name}(self):\n        {body}\n" for name, body in bodies.items())
    return "from warmslot.plugin import Plugin, hook\nclass Idle(Plugin):\n" + "".join(methods)


def report() -> str:
    size, _ = SIZES["10 KB"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        settings: dict[str, JSON] = {"None": {}}
        for keyword in ("def", "async def"):
            path = folder / f"{keyword}.py"
            path.write_text(source(keyword))
            settings[f"{PLUGINS}, with `{keyword}`"] = {f"idle{number}": {"path": path} for number in range(PLUGINS)}
        meters = [stack.enter_context(metered(plugins=plugins)) for plugins in settings.values()]
        turns = _side_by_side([partial(meter.request_seconds, meter.history(size), TURNS) for meter in meters])
        chunks = _side_by_side([meter.chunk_seconds for meter in meters])
    rows = []
    for place, name in enumerate(settings):
        turn = statistics.median(seconds[place] for seconds in turns)
        added = statistics.median(seconds[place] - seconds[0] for seconds in turns)
        chunk = statistics.median(seconds[place] for seconds in chunks)
        share = statistics.median(seconds[place] / seconds[0] - 1 for seconds in chunks)
        rows.append([name, f"{1000 * turn:.2f}", f"{1000 * added:+.2f}", f"{1000 * chunk:.3f}", f"{share:+.1%}"])
    return markdown(["Plugins", "A warm turn, ms", "Added, ms", "A streamed chunk, ms", "Added"], rows)


def _side_by_side(measures: Sequence[Callable[[], float]]) -> list[list[float]]:
    """Each round's figures. They are taken at once, as a machine's speed drifts by more than the plugins cost."""
    with ThreadPoolExecutor(len(measures)) as threads:
        return [list(threads.map(operator.call, measures)) for _ in range(ROUNDS)]

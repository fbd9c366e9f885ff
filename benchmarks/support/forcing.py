"""Making a real server say a chosen reply, and seeing the prompt that it was given."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support import templates
from benchmarks.support.serving import Endpoint, Headers
from warmslot.cli.template_check import scripted_model
from warmslot.plugin import JSON, Message

# A plugin that comes last, and tells the client the final prompt.
WITNESS = """
from warmslot.plugin import Plugin, hook

class Witness(Plugin):
    @hook
    def watch_reply(self, request, prompt):
        request.notes["prompt"] = prompt.text
"""


def witness(folder: Path) -> JSON:
    (folder / "witness.py").write_text(WITNESS)
    return {"witness": {"path": folder / "witness.py"}}


def scripted_file(folder: Path, template: str) -> Path:
    path = folder / f"{template}.gguf"
    return path if path.exists() else scripted_model.write(path, templates.path_of(template).read_text())


def scripted(folder: Path, template: str, context: int = 4096, **plugins: Any) -> JSON:
    """A model's configuration. The puppet has a token a byte, so no text has two splits."""
    model = scripted_file(folder, template)
    return {"model": model, "slots": 1, "context": context, "args": scripted_model.ARGS, "plugins": plugins}


def saying(text: str) -> JSON:
    """Request fields. They can't be sent beside tools: use `puppet.cue` there."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}", "max_tokens": 4 * len(text) + 2}


def in_tokens(ids: Sequence[int]) -> JSON:
    return {"grammar": "root ::= " + " ".join(f"<[{token}]>" for token in ids), "max_tokens": len(ids) + 2}


@dataclass
class Said:
    answer: JSON

    @property
    def message(self) -> Any:
        return self.answer["choices"][0]["message"]

    @property
    def prompt(self) -> str:
        return str(self.answer["warmslot"]["prompt"])

    @property
    def reused(self) -> int:
        return int(self.answer["timings"]["cache_n"])

    @property
    def held(self) -> int:
        """What the turn left in its slot: the last token is never evaluated."""
        return int(self.answer["usage"]["total_tokens"]) - 1


def talk(
    server: Endpoint,
    model: str,
    messages: list[Message],
    reply: str | None = "OK",
    headers: Headers = None,
    **fields: Any,
) -> Said:
    """`reply` is None when something else forces it."""
    forced = {"max_tokens": scripted_model.REACH} if reply is None else saying(reply)
    return Said(server.chat(messages, headers, model=model, **(forced | fields)))

"""A stand-in for llama-server that answers at once, for overhead and for faults.

It is held to the same contract tests as a real current build. A token is four characters. `FAKE_QUIRKS` switches on
faults and kinds of model, and request fields that start with `fake_` steer a reply. `FAKE_QUIRKS_FILE` names a file of
quirks, which may change while the server runs.
"""

import argparse
import asyncio
import os
import shlex
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import orjson
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

JSON: TypeAlias = dict[str, Any]
"""Tests start this program hundreds of times, so it imports nothing of Warmslot's."""

FLAGS = "--ctx-size --cache-ram --slot-save-path --kv-unified --chat-template-file --no-cache-idle-slots --slots"
ANSWERS = {
    "--help": FLAGS,
    "--version": "version: 0.5.0-dev (build 1, commit 0c1e570)",
    "--list-devices": "Available devices:\n  (none)",
}
OPENING = "<|im_start|>assistant\n"


def has(quirk: str) -> bool:
    file = os.environ.get("FAKE_QUIRKS_FILE")
    return quirk in (Path(file).read_text() if file else os.environ.get("FAKE_QUIRKS", "")).split()


def count(text: str) -> int:
    return -(-len(text) // 4)


def compute(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def program(folder: Path) -> Path:
    """A file that can be run in place of llama-server."""
    path = folder / "fake-server"
    cases = "".join(f"{flag}) echo {shlex.quote(text)}; exit;;\n" for flag, text in ANSWERS.items())
    # Each probe of a binary names a missing model. The shell answers it, as starting Python costs far more.
    cases += '--model) [ -e "$2" ] || { echo "failed to load model" >&2; exit 1; };;\n'
    path.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\nexec "{sys.executable}" "{__file__}" "$@"\n')
    path.chmod(0o700)
    return path


def answer(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def refusal(status: int, message: str) -> web.Response:
    return answer({"error": {"code": status, "message": message, "type": "server_error"}}, status)


def render(body: JSON, *, is_wrapped: bool = True) -> str:
    exact = (is_wrapped and body.get("chat_template_kwargs")) or {}
    history: str | None = exact.get("warmslot_history")
    if history is None:
        history = "".join(f"<|im_start|>{one['role']}\n{_text(one)}<|im_end|>\n" for one in body["messages"])
        if body.get("tools"):
            history = f"<|im_start|>tools\n{orjson.dumps(body['tools']).decode()}<|im_end|>\n{history}"
    opening: str = exact.get("warmslot_opening", OPENING)
    return history + opening if body.get("add_generation_prompt", True) else history


def _text(message: JSON) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "<__media__>") for part in content)


def _spelled(token: int) -> str:
    """A token's id is its bytes. Small numbers stand for themselves."""
    return f"{token:04}" if token < 10_000 else token.to_bytes(8).lstrip(b"\0").decode(errors="replace")


def shared_length(a: str, b: str) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


class Slot:
    def __init__(self, number: int) -> None:
        self.id = number
        self.text = ""
        self.prompt: str | None = None
        self.generated = ""
        self.decoded = 0
        self.busy = False
        self.restored = False
        self.has_next_token = False

    def view(self) -> JSON:
        view: JSON = {"id": self.id, "busy" if has("new_slots") else "is_processing": self.busy}
        if self.prompt is None:
            return view
        progress = [{"has_next_token": self.has_next_token, "n_decoded": self.decoded * self.busy}]
        view |= {"next_token": progress, "prompt": self.prompt, "generated": self.generated}
        return view | ({} if has("no_counts") else {"n_prompt_tokens": count(self.text)})


class Fake:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.slots = [Slot(number) for number in range(options.parallel)]
        self.context = options.ctx_size // (1 if options.kv_unified else options.parallel)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key = os.environ.get("LLAMA_API_KEY")
        if key and request.path != "/health" and request.headers.get("Authorization") != f"Bearer {key}":
            return refusal(401, "Invalid API Key")
        return await handler(request)

    async def get(self, request: web.Request) -> web.Response:
        props = {"default_generation_settings": {"n_ctx": self.context}, "total_slots": len(self.slots)}
        build = "b2-fake" if has("upgraded") else "b1-fake"
        answers: dict[str, Callable[[], object]] = {
            "health": lambda: {"status": "ok"},
            "props": lambda: props | {"model_path": self.options.model, "build_info": build},
            "slots": lambda: [slot.view() for slot in self.slots],
            "v1/models": lambda: {
                "object": "list",
                "data": [{"id": "chat", "object": "model", "owned_by": "llamacpp"}],
            },
        }
        name = request.match_info["name"]
        return answer(answers[name]()) if name in answers else refusal(404, "File Not Found")

    async def unsupported(self, _request: web.Request) -> web.Response:
        return refusal(501, "not supported")

    async def template(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        compute(body.get("fake_render", 0))
        return answer({"prompt": render(body)})

    async def tokenize(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        text = body["content"] if isinstance(body["content"], str) else "".join(body["content"])
        pieces = [text] if text.startswith("<|") and text.count("|") == 2 and text.endswith("|>") else None
        pieces = pieces or [text[at : at + 4] for at in range(0, len(text), 4)]
        ids = [int.from_bytes(piece.encode()) if len(piece.encode()) <= 8 else 1 for piece in pieces]
        pairs = [{"id": number, "piece": piece} for number, piece in zip(ids, pieces, strict=True)]
        return answer({"tokens": pairs if body.get("with_pieces") else ids})

    async def act(self, request: web.Request) -> web.Response:
        slot, action = self.slots[int(request.match_info["slot"])], request.query["action"]
        if action == "erase":
            slot.text = ""
            return answer({"n_erased": 0})
        path = Path(self.options.slot_save_path, orjson.loads(await request.read())["filename"])
        magic = b"old2" if has("old_format") else b"new3"
        if action == "save":
            is_short = has("full_everywhere") or (has("full_memory") and not path.is_symlink())
            if is_short or (has("full_disk") and not path.name.startswith("probe")):
                path.write_bytes(magic)
                if has("silent_save"):
                    return answer({"n_saved": 0, "n_written": 0, "timings": {"save_ms": 0.01}})
                return refusal(500, "Unable to save slot")
            written = path.write_bytes(magic + slot.text.encode())
            return answer({"n_saved": count(slot.text), "n_written": written, "timings": {"save_ms": 0.01}})
        if not (data := path.read_bytes()).startswith(magic):
            slot.text = ""
            return refusal(400, "Unable to restore slot")
        slot.text, slot.restored = "" if has("window") else data[4:].decode(), True
        return answer({"timings": {"restore_ms": 0.01}})

    async def embed(self, request: web.Request) -> web.Response:
        inputs = orjson.loads(await request.read()).get("input")
        if not inputs:
            return refusal(400, "no input")
        if "fake_crash" in inputs:
            os.abort()
        data = [{"index": index, "embedding": [len(text)]} for index, text in enumerate(inputs)]
        return answer({"data": data, "usage": {"prompt_tokens": sum(map(count, inputs))}})

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        compute(body.get("fake_launch", 0))
        if "fake_error" in body:
            return refusal(500, body["fake_error"])
        if request.path == "/infill":
            if "prompt" not in body:
                return refusal(400, "no prompt")
            body["prompt"] = body["input_prefix"] + body["input_suffix"]
        limit = body.get("n_predict", body.get("max_tokens", 1))
        if limit < -1 or not isinstance(body.get("temperature", 0), int | float):
            return refusal(400, "invalid field")
        prompt = render(body, is_wrapped=not has("unwrapped_chat")) if "messages" in body else body["prompt"]
        if isinstance(prompt, list):
            prompt = "".join(part if isinstance(part, str) else _spelled(part) for part in prompt)
        if has("shifted_pins") and "id_slot" in body:
            body["id_slot"] = (body["id_slot"] + 1) % len(self.slots)
        if (pin := body.get("id_slot", -1)) < 0 or has("no_pins") or (has("no_chat_pins") and "messages" in body):
            idle = [slot for slot in self.slots if not slot.busy] or self.slots
            alike = [slot for slot in idle if slot.text and prompt.startswith(slot.text[:-8])]
            slot = alike[0] if alike else min(idle, key=lambda slot: len(slot.text))
        elif (slot := self.slots[pin]).busy:
            os.abort()  # The real one may put another conversation's text in the running reply.
        shared = count(slot.text) if prompt.startswith(slot.text) else shared_length(slot.text, prompt) // 4
        cached = min(shared, count(prompt) - 1) * body.get("cache_prompt", True)
        is_wrong = has("wrong_restore") or (has("full_window") and not prompt.startswith(slot.text))
        drift = 0.2 * (slot.restored and is_wrong)
        if has("rounding"):
            drift += 0.05 * (slot.restored or not cached)
        slot.text = slot.prompt = prompt
        slot.decoded, slot.busy, slot.restored, slot.has_next_token = 0, True, False, True
        try:
            return await Reply(self, request, body, slot, max(cached, 0), drift).send(
                min(max(limit, 1), body.get("fake_tokens", 10**9))
            )
        finally:
            slot.busy = False


class Reply:
    def __init__(self, fake: Fake, request: web.Request, body: JSON, slot: Slot, cached: int, drift: float) -> None:
        self.request = request
        self.body = body
        self.slot = slot
        self.cached = cached
        self.drift = drift
        self.total = count(slot.text)
        self.text = ""
        self.is_chat = "messages" in body
        self.envelope = {
            "id": "chatcmpl-1",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": fake.options.alias or fake.options.model,
        }

    def piece(self) -> str:
        slot = self.slot
        piece = f" {zlib.crc32(b'%d' % slot.decoded) % 4096:03x}"
        slot.text += self.text[-4:]  # A token is evaluated only to get the next.
        self.text, slot.decoded = self.text + piece, slot.decoded + 1
        return piece

    def event(self, content: str, **fields: Any) -> JSON:
        if not self.is_chat:
            return {"content": content, "stop": False, "tokens_predicted": self.slot.decoded} | fields
        is_thinking = self.body.get("fake_think") and self.body["messages"][-1]["role"] != "assistant"
        delta = {"reasoning_content" if is_thinking else "content": content}
        choice = {"index": 0, "delta": delta, "finish_reason": fields.pop("finish_reason", None)}
        return self.envelope | {"choices": [choice]} | fields

    def ending(self) -> JSON:
        self.slot.generated, self.slot.has_next_token = self.text, False
        self.slot.busy, generated = False, self.slot.decoded
        timings = {"cache_n": self.cached, "prompt_n": self.total - self.cached, "prompt_ms": self.total - self.cached}
        usage = {"prompt_tokens": self.total, "completion_tokens": generated, "total_tokens": self.total + generated}
        fields: JSON = {"timings": timings | {"predicted_n": generated, "predicted_ms": generated}}
        if self.is_chat:
            verbose = {"__verbose": {"id_slot": self.slot.id, "truncated": False}} if self.body.get("verbose") else {}
            return fields | verbose | {"usage": usage, "finish_reason": "length"}
        scores = [{"top_logprobs": [{"logprob": -7.91 + self.drift}]}]
        native: JSON = {
            "stop": True,
            "stop_type": "limit",
            "model": self.envelope["model"],
            "tokens_evaluated": self.total,
        }
        native["id_slot"] = self.slot.id
        return fields | native | ({"completion_probabilities": scores} if self.body.get("n_probs") else {})

    async def stall(self, response: web.StreamResponse) -> None:
        compute(self.body.get("fake_compute", 0))
        # Its keep-alive comments come from another thread, and so go on in a hang.
        while self.body.get("fake_hang") and not Path(self.body["fake_hang"]).exists():
            Path(self.body["fake_hang"]).touch()
            for _ in range(600):
                await response.write(b":\n\n")
                await asyncio.sleep(0.1)

    async def send(self, tokens: int) -> web.StreamResponse:
        if not self.body.get("stream"):
            content = "".join(self.piece() for _ in range(tokens))
            whole = self.event(content, **self.ending())
            for choice in whole.get("choices", ()):
                choice["message"], whole["object"] = choice.pop("delta") | {"role": "assistant"}, "chat.completion"
            return answer(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)

        async def write(event: JSON) -> None:
            await response.write(b"data: " + orjson.dumps(event) + b"\n\n")

        if self.body.get("return_progress") and not has("no_progress"):
            for processed in (self.cached, self.total):
                progress = {"total": self.total, "cache": self.cached, "processed": processed, "time_ms": 1}
                await write(self.event("", prompt_progress={"done": 1} if has("new_progress") else progress))
                compute(self.body.get("fake_batch", 0) * (processed < self.total))
        await self.stall(response)
        for _ in range(tokens):
            if pause := self.body.get("fake_pause"):
                await asyncio.sleep(pause)
            await write(self.event(self.piece()))
        await response.write(b":\n\n" * has("comments"))
        await write(self.event("", **self.ending()))
        await response.write_eof(b"data: [DONE]\n\n" * self.is_chat)
        return response


def main() -> None:
    for flag, text in ANSWERS.items():
        if flag in sys.argv:
            print(text)
            return
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in {
        "model": "chat",
        "alias": "",
        "host": "127.0.0.1",
        "slot-save-path": "",
        "port": 0,
        "parallel": 4,
        "ctx-size": 4096,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--kv-unified", action="store_true")
    fake = Fake(options := parser.parse_known_args()[0])
    if options.model.endswith(".gguf") and not Path(options.model).exists():
        sys.exit("failed to load model")
    while has("hang_at_start"):
        time.sleep(0.1)
    app = web.Application(middlewares=[fake.guard], client_max_size=2**27)
    posts: dict[str, Handler] = {
        "/apply-template": fake.template,
        "/tokenize": fake.tokenize,
        "/slots/{slot}": fake.act,
    }
    posts |= dict.fromkeys(("/completion", "/infill", "/v1/chat/completions"), fake.generate)
    posts |= {"/v1/embeddings": fake.embed, "/rerank": fake.unsupported}
    app.add_routes([web.get("/{name:.*}", fake.get), *(web.post(*route) for route in posts.items())])
    place: JSON = (
        {"path": options.host} if options.host.endswith(".sock") else {"host": options.host, "port": options.port}
    )
    settings: JSON = {"access_log": None, "handler_cancellation": True, "shutdown_timeout": 0.1, "backlog": 2048}
    web.run_app(app, **place, **settings, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main()

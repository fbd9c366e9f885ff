"""What stands in for llama-server. It takes the same calls, with no process, socket or weights."""

import array
import asyncio
import base64
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import orjson

from warmslot.errors import SetupError
from warmslot.llamacpp.client import Client, Headers, Listener
from warmslot.llamacpp.encoders import outputs_of
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.flags import number_of, value_of
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.supervisor import Server
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON, Delta
from warmslot.prompts.media import Media
from warmslot.prompts.model import infill_text
from warmslot.testing.replies import Script, Speech
from warmslot.testing.template import CHATML, ChatTemplate
from warmslot.testing.tokenizer import Tokenizer, embedding_of

BUILD = "stand-in"
_NEEDS = {"/v1/embeddings": "embeddings", "/embeddings": "embeddings", "/rerank": "rerank", "/infill": "text"}


class StandInServer(Server):
    def __init__(self, name: str, command: Command, runtime: Path, script: Script) -> None:
        super().__init__(name, command, runtime)
        self._script = script

    @property
    def is_unreachable(self) -> bool:
        return False

    async def start(self) -> None:
        self._command.prepare()
        try:
            self.client = _Model(self._command, self._script)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template of `{self.name}` does not compile: {error}") from None
        self.props = await self.client.get("/props")
        self.up = True


@dataclass
class _Slot:
    tokens: list[str] = field(default_factory=list)
    view: JSON = field(default_factory=lambda: {"is_processing": False})


class _Model(Client):
    def __init__(self, command: Command, script: Script) -> None:
        super().__init__("", None, open_session=lambda place, key: None)  # type: ignore[arg-type, return-value]
        argv = command.argv
        file = value_of(argv, "--chat-template-file")
        source = Path(file).read_text("utf-8") if file else CHATML
        self._script = script
        self._marker = command.env["LLAMA_MEDIA_MARKER"]
        self._template = ChatTemplate(source, self._marker)
        self._tokenizer = Tokenizer(source)
        self._outputs = set(outputs_of(None, argv)) - ({"text"} if "--pooling" in argv else set())
        self._slots = [_Slot() for _ in range(number_of(argv, "--parallel"))]
        self._context = number_of(argv, "--ctx-size") // (1 if "--kv-unified" in argv else len(self._slots))
        self._snapshots = Path(value_of(argv, "--slot-save-path") or "")

    async def get(self, path: str, headers: Headers = None) -> Any:
        if path == "/slots":
            return [slot.view | {"id": number} for number, slot in enumerate(self._slots)]
        sizes = {"default_generation_settings": {"n_ctx": self._context}, "total_slots": len(self._slots)}
        return sizes | {"build_info": BUILD, "media_marker": self._marker}

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        body = await self._receive(body)
        if path.startswith("/slots/"):
            number, _, action = path.removeprefix("/slots/").partition("?action=")
            return self._act(self._slots[int(number)], action, self._snapshots / body.get("filename", ""))
        routes: dict[str, Callable[[JSON], object]] = {
            "/apply-template": lambda body: {"prompt": self._template.render(body)},
            "/tokenize": self._tokenize,
            "/detokenize": lambda body: {"content": "".join(self._tokenizer.split(body["tokens"]))},
            "/v1/embeddings": self._embed,
            "/embeddings": self._embed_natively,
            "/rerank": self._rerank,
        }
        is_probe = "input_extra" in body  # That is how `slots/endpoints.py` learns whether a route is on.
        if is_probe and _NEEDS.get(path) in self._outputs:
            raise UpstreamError("The route is on, but does not take this body.")
        if path not in routes or (path in _NEEDS and _NEEDS[path] not in self._outputs):
            raise UpstreamError(f"The stand-in model does not serve {path}.", status=501)
        return routes[path](body)

    async def overwrite(self, slot: int | None, **fields: object) -> None:
        await self.erase(slot or 0)

    async def stream(self, path: str, body: JSON, listener: Listener, headers: Headers = None) -> None:
        body = await self._receive(body)
        if "text" not in self._outputs:
            raise UpstreamError("This stand-in model can't generate text.", code="not_supported")
        slot = self._slots[body.get("id_slot", 0)]
        tokens = self._prompt_of(body)
        speech = self._speech(body, tokens, held=slot.tokens if body.get("cache_prompt", True) else [])
        if _needs_no_prefill(slot, body):
            tokens = slot.tokens
        slot.tokens = tokens
        slot.view = {"is_processing": True, "prompt": "".join(tokens)}
        try:
            for event in speech.events():
                if listener(event):
                    return
                await asyncio.sleep(0)
        finally:
            written = self._template.spelled(speech.message, body)
            slot.tokens = tokens + self._tokenizer.split(written)
            slot.view |= {"is_processing": False, "generated": written, "next_token": {"n_decoded": speech.tokens}}
        listener(speech.ending())

    async def _receive(self, body: JSON) -> JSON:
        await asyncio.sleep(0)
        self._script.sent.append(orjson.loads(orjson.dumps(body)))
        return self._script.sent[-1]

    def _prompt_of(self, body: JSON) -> list[str]:
        """Each image is named by its data, so that no other is taken for it."""
        prompt = infill_text(body) if "input_prefix" in body else body.get("prompt", "")
        if "messages" in body:
            media = Media.of(body)
            prompt = media.native_prompt(media.tagged(self._template.render(body), self._marker), self._marker)
        if isinstance(prompt, dict):
            prompt = Media.of({"prompt": prompt}).tagged(prompt["prompt_string"], self._marker)
        return self._tokenizer.split(prompt)

    def _speech(self, body: JSON, tokens: list[str], held: list[str]) -> Speech:
        total = len(tokens)
        if total >= self._context:
            sizes = {"n_prompt_tokens": total, "n_ctx": self._context}
            raise UpstreamError("The request exceeds the context.", code="exceed_context_size_error", details=sizes)
        shared = sum(itertools.takewhile(bool, map(operator.eq, held, tokens[:-1])))
        prefill = Progress(total, shared, total, milliseconds=total - shared)
        limit = body.get("n_predict", -1)
        room = self._context - total
        deltas = self._deltas(body, "".join(tokens)) if limit else []
        return Speech(body, prefill, deltas, room if limit < 0 else min(limit, room))

    def _deltas(self, body: JSON, prompt: str) -> list[Delta]:
        answer = self._script.answer
        if callable(answer):
            answer = answer(prompt)
        elif body.get("continue_final_message") and not body["messages"][-1].get("content"):
            raise UpstreamError("The stand-in has only one reply, so it can't be made to answer.")
        return list(map(Delta, self._tokenizer.split(answer)) if isinstance(answer, str) else answer)

    def _act(self, slot: _Slot, action: str, file: Path) -> JSON:
        if action == "save":
            written = file.write_bytes(orjson.dumps("".join(slot.tokens)))
            return {"n_saved": len(slot.tokens), "n_written": written, "timings": {"save_ms": 0.01}}
        slot.tokens = self._tokenizer.split(orjson.loads(file.read_bytes()) if action == "restore" else "")
        return {"timings": {"restore_ms": 0.01}}

    def _tokenize(self, body: JSON) -> JSON:
        pieces = self._tokenizer.split(body["content"], special=body.get("parse_special", True))
        tokens = [{"id": self._tokenizer.id_of(piece), "piece": piece} for piece in pieces]
        return {"tokens": tokens if body.get("with_pieces") else [token["id"] for token in tokens]}

    def _embed(self, body: JSON) -> JSON:
        inputs = list(map(self._tokenizer.split, body["input"]))
        vectors: list[Any] = [embedding_of("".join(tokens)) for tokens in inputs]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(array.array("f", vector)).decode() for vector in vectors]
        data = [{"index": index, "object": "embedding", "embedding": vector} for index, vector in enumerate(vectors)]
        return {"data": data, "usage": {"prompt_tokens": sum(map(len, inputs))}}

    def _embed_natively(self, body: JSON) -> list[JSON]:
        return [{"index": one["index"], "embedding": [one["embedding"]]} for one in self._embed(body)["data"]]

    def _rerank(self, body: JSON) -> JSON:
        answer = self._embed({"input": [body["query"], *body["documents"]]})
        query, *documents = (one["embedding"] for one in answer.pop("data"))
        scores = (sum(map(operator.mul, query, document)) for document in documents)
        return answer | {"results": [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]}


def _needs_no_prefill(slot: _Slot, body: JSON) -> bool:
    """Whether this is an idle prefill that a real server would be spared: our replies just lack their end token."""
    is_idle_prefill = body.get("n_predict") == 0 and isinstance(body.get("prompt"), str)
    return is_idle_prefill and bool(slot.view.get("generated")) and body["prompt"].startswith("".join(slot.tokens))

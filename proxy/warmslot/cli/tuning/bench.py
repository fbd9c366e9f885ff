"""Timing one kind of request on servers started with different flags."""

import base64
import io
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from warmslot.backends.local.command_line import environment
from warmslot.cli.tuning.search import Choice
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp.binary import command_of
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import runtime_folder
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON
from warmslot.provision.weights import Weights

IMAGE_ROOM = 4096
_TUNED = ("-t", "--threads", "-tb", "--threads-batch", "-b", "--batch-size", "-ub", "--ubatch-size")
_TUNED_SWITCHES = ("-fa", "--flash-attn")
_TEXT = "The ferry left at dawn with forty crates of pears, two bicycles and a piano that nobody had ordered. "


@dataclass(frozen=True, kw_only=True)
class Bench:
    binary: Path
    weights: Weights
    config: ModelConfig
    folder: Path
    prompt_tokens: int
    reply_tokens: int
    image: bytes | None
    repeats: int
    report: Callable[[Choice, str], None]

    async def measure(self, choice: Choice) -> float | None:
        with runtime_folder() as runtime:
            server = Server("tune", self._command(choice), runtime.path)
            try:
                await server.start()
                body = await self._body(server)
                await server.client.overwrite(None, prompt=_TEXT)
                seconds = statistics.median([await _time(server, body) for _ in range(self.repeats)])
            except (SetupError, RequestError) as error:
                self.report(choice, f"failed: {error}")
                return None
            finally:
                await server.stop()
        self.report(choice, f"{seconds:.3f} s")
        return seconds

    def _command(self, choice: Choice) -> Command:
        context = self.prompt_tokens + self.reply_tokens + 64 + IMAGE_ROOM * bool(self.image)
        argv: list[object] = [*command_of(self.binary), "--model", self.weights.model, "--parallel", 1]
        argv += ["--ctx-size", context, "--cache-ram", 0]
        argv += ["--mmproj", self.weights.mmproj] if self.weights.mmproj else []
        argv += ["--device", ",".join(self.config.devices).replace("cpu", "none")] if self.config.devices else []
        argv += [*untuned(UserFlags.parse(self.config.args).passed), *words(choice)]
        return Command(list(map(str, argv)), environment(self.config.env), self.folder)

    async def _body(self, server: Server) -> JSON:
        sample = (await server.client.post("/tokenize", {"content": _TEXT * 2}))["tokens"]
        prompt = (sample * (self.prompt_tokens // len(sample) + 1))[: self.prompt_tokens]
        if self.image:
            text = (await server.client.post("/detokenize", {"tokens": prompt}))["content"]
            marker = server.props.get("media_marker", "<__media__>")
            prompt = {"prompt_string": marker + text, "multimodal_data": [base64.b64encode(self.image).decode()]}
        # The reply repeats one token, since any other might end it, or not be text.
        reply = {"n_predict": self.reply_tokens, "logit_bias": [[sample[1], 1000]], "temperature": 0}
        return {"prompt": prompt, "cache_prompt": False, **reply}


def words(choice: Choice) -> list[str]:
    return [word for pair in choice.items() for word in pair]


def untuned(args: Sequence[str]) -> list[str]:
    """The flags that stay, whatever is found."""
    return [
        word
        for before, word in zip(["", *args], args, strict=False)
        if word not in (*_TUNED, *_TUNED_SWITCHES)
        and before not in _TUNED
        and not (before in _TUNED_SWITCHES and not word.startswith("-"))
    ]


def sample_image(path: Path | None) -> bytes:
    """As a PNG. Any image of a size takes as long as another."""
    from PIL import Image

    try:
        image = Image.open(path) if path else Image.radial_gradient("L").resize((768, 768))
        image.convert("RGB").save(encoded := io.BytesIO(), "PNG")
    except (OSError, Image.DecompressionBombError) as error:
        raise SetupError(f"Can't read the image: {error}") from None
    return encoded.getvalue()


async def _time(server: Server, body: JSON) -> float:
    started = time.perf_counter()
    await server.client.post("/completion", body)
    return time.perf_counter() - started

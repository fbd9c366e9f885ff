"""Starting a model's servers with the flags that suit what they turn out to be able to do."""

import contextlib
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson
import xxhash

from warmslot.config.schema import ModelConfig
from warmslot.engine.hosting.weights import Weights
from warmslot.errors import RequestError, SetupError
from warmslot.host.chain import Chain
from warmslot.plugin import Launch
from warmslot.servers import wrapper
from warmslot.servers.advice import Machine, advice, cpu_features
from warmslot.servers.binary import Binary
from warmslot.servers.devices import placements, usable_cores, uses_gpu
from warmslot.servers.flags import UserFlags, value_of
from warmslot.servers.layout import Layout
from warmslot.servers.process import Command
from warmslot.servers.supervisor import Server
from warmslot.slots import probe
from warmslot.slots.abilities import Abilities
from warmslot.slots.padding import Padding
from warmslot.stamps import stamps_of

log = logging.getLogger(__name__)

PROBE_TOKENS = 48
WINDOW_SLACK = 320
"""A sliding-window cache keeps a micro-batch more than its window, rounded up to 256."""
_THREAD_FLAGS = ("-t", "--threads", "-tb", "--threads-batch")


@dataclass(frozen=True)
class Site:
    """Where servers run."""

    runtime: Path
    snapshots: Path
    state: Path | None
    cache_memory: int

    folder: Path
    """What relative paths in a user's flags start from."""


@dataclass(frozen=True)
class Launched:
    servers: list[Server]
    abilities: Abilities
    fingerprint: str
    layout: Layout
    template: str | None
    marker: str
    default_max_tokens: int | None
    batch_tokens: int

    padding: Padding

    placements: list[list[str]]
    """Each replica's flags for its devices or threads."""

    advice: list[str]
    """How the servers leave the machine's speed unused."""


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """llama-server reads flags from `LLAMA_ARG_*` too, where we would not see them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")} | dict(extra)


class Launcher:
    def __init__(self, name: str, config: ModelConfig, weights: Weights, binary: Binary, site: Site) -> None:
        self._name = name
        self._config = config
        self.weights = weights
        self._binary = binary
        self._site = site
        self._flags = UserFlags.parse(config.args)
        self._layout = Layout.of(config, self._flags)
        self._marker = f"<__media_{secrets.token_hex(12)}__>"
        self._launch = Launch(model=name)
        self._metadata = weights.metadata
        self._template_args: list[str] = []
        self._placements: list[list[str]] = []
        self._hints: list[str] = []
        self._launched_as: str | None = None

    def can_launch_again(self, binary: Path) -> bool:
        """Whether no file has changed since its last launch."""
        return binary == self._binary.path and self._launched_as == self._fingerprint()

    async def suits(self, chain: Chain) -> bool:
        """Whether other plugins would have had the servers started just as they were."""
        return await self._configured(chain) == self._launch

    async def launch(self, chain: Chain) -> Launched:
        config, gpus = self._config, self._binary.gpus
        self._launch = await self._configured(chain)
        self._placements = placements(config.replicas, gpus, config.devices, self._launch.args, usable_cores())
        self._template_args = self._write_template()
        fingerprint = self._fingerprint()

        async with contextlib.AsyncExitStack() as on_failure:
            abilities = probe.recall(self._site.state, fingerprint)
            first = await self._start(0, abilities or Abilities(), on_failure)
            if abilities is None:
                abilities = await self._probe(first, fingerprint)
                if not abilities.snapshots:
                    await first.stop()
                    first = await self._start(0, abilities, on_failure)
            others = [await self._start(number, abilities, on_failure) for number in range(1, self._config.replicas)]
            self._hints = self._hints if self._launched_as else await self._advice(first)
            on_failure.pop_all()
        self._launched_as = fingerprint
        return Launched(
            [first, *others],
            abilities,
            fingerprint,
            self._layout,
            self._launch.template,
            first.props.get("media_marker", "<__media__>"),
            self._flags.default_max_tokens,
            int(value_of(self._launch.args, "-b", "--batch-size") or 2048),
            self._padding(abilities, first),
            self._placements,
            self._hints,
        )

    @property
    def _uses_gpu(self) -> bool:
        return uses_gpu(self._binary.gpus, self._config.devices, self._launch.args)

    async def _advice(self, server: Server) -> list[str]:
        return list(advice(await Machine.inspect(), self._binary.gpus, list(server.log), uses_gpu=self._uses_gpu))

    def _padding(self, abilities: Abilities, server: Server) -> Padding:
        args, features = self._launch.args, cpu_features(server.log) or []
        has_slow_kernel = "SSE3" in features and "F16C" not in features
        is_stock = {"-fa", "--flash-attn", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}.isdisjoint(args)
        # Filler is dropped by rewinding the slot. A GPU has no such cliff.
        return Padding(
            enabled=self._config.pad_batches and abilities.snapshots and abilities.rewinds and not self._uses_gpu,
            suspected=has_slow_kernel and is_stock,
            micro_batch=int(value_of(args, "-ub", "--ubatch-size") or 512),
        )

    async def _configured(self, chain: Chain) -> Launch:
        args, env = list(self._flags.passed), dict(self._config.env)
        launch = Launch(model=self._name, args=args, env=env, template=self._find_template())
        try:
            await chain.run("configure_launch", launch=launch)
        except RequestError as error:
            raise SetupError(f"Model `{self._name}` did not start: {error}") from None
        return launch

    async def _start(self, number: int, abilities: Abilities, on_failure: contextlib.AsyncExitStack) -> Server:
        env = environment(self._launch.env)
        # Slot debugging shows a reply's raw text in /slots, which only Warmslot can reach.
        env |= {"LLAMA_SERVER_SLOTS_DEBUG": "1", "LLAMA_MEDIA_MARKER": self._marker}
        argv = [
            str(self._binary.path),
            *self._shortcuts(),
            *self._model_args(),
            *self._template_args,
            *self._own_args(abilities),
        ]
        argv += self._placements[number]
        name = self._name if self._config.replicas == 1 else f"{self._name}/{number}"
        server = Server(name, Command(argv, env, self._site.folder), self._site.runtime)
        on_failure.push_async_callback(server.stop)
        await server.start()
        return server

    def _model_args(self) -> list[str]:
        """All that bears on what a snapshot means."""
        layout, files = self._layout, self.weights
        args = ["--model", str(files.model), *(["--mmproj", str(files.mmproj)] if files.mmproj else [])]
        args += [
            "--parallel",
            str(layout.slots),
            *(["--ctx-size", str(layout.total)] if layout.total else []),
        ]
        # To some builds, one slot alone means four.
        if layout.shared or layout.slots == 1:
            args.append("--kv-unified")
        return [*args, *self._launch.args]

    def _shortcuts(self) -> list[str]:
        """Steps of the server's start that would change nothing. A user's flags come later, and prevail."""
        flags, args = self._binary.flags, []
        is_all_in_ram = not self._uses_gpu and "--rpc" not in self._launch.args
        if "--fit" in flags and self._layout.total and is_all_in_ram:
            args += ["--fit", "off"]
        if "--no-warmup" in flags and self._launched_as:
            args.append("--no-warmup")  # A request is waiting, and does the same.
        return args

    def _own_args(self, abilities: Abilities) -> list[str]:
        if abilities.snapshots:
            args = ["--cache-ram", "0", "--slot-save-path", str(self._site.snapshots)]
        else:
            # Similarity would put a newcomer in another's slot without keeping what was there.
            megabytes = self._site.cache_memory // self._config.replicas // 1024**2
            args = ["--cache-ram", str(megabytes), "--slot-prompt-similarity", "0"]
        optional = ("--no-cache-idle-slots", "--log-prefix", "--log-timestamps", "--slots")
        return [*args, *(flag for flag in optional if flag in self._binary.flags), "--log-colors", "off"]

    def _find_template(self) -> str | None:
        flags = self._flags
        if flags.template_file:
            try:
                return (self._site.folder / flags.template_file).read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise SetupError(f"Model `{self._name}`: can't read --chat-template-file: {error}") from None
        if flags.template:
            return flags.template if "{" in flags.template else None
        return self._metadata.get("tokenizer.chat_template")

    def _write_template(self) -> list[str]:
        template, flags = self._launch.template, self._flags
        if template is None:
            return ["--chat-template", flags.template] if flags.template else []
        # Any template of ours would hide the second one that such a model has for tools.
        is_models_own = template == self._metadata.get("tokenizer.chat_template")
        if is_models_own and ("tokenizer.chat_template.tool_use" in self._metadata or "{" not in template):
            return []
        path = self._site.runtime / f"{xxhash.xxh3_64_hexdigest(template.encode())}.jinja"
        path.write_text(template if "--no-jinja" in self._launch.args else wrapper.wrap(template), "utf-8")
        return ["--chat-template-file", str(path)]

    def _fingerprint(self) -> str:
        """Changes with the binary, its libraries, any file that the flags name, and any flag but threads."""
        args = self._model_args()
        pairs = zip(["", *args], args, strict=False)
        words = [word for before, word in pairs if word not in _THREAD_FLAGS and before not in _THREAD_FLAGS]
        binary = self._binary.path.resolve()
        named = [self._site.folder / part.split(":")[0] for word in words for part in {word, *word.split(",")}]
        libraries = [
            path for folder in (binary.parent, binary.parent.parent / "lib") for path in folder.glob("libllama.*")
        ]
        files = stamps_of(filter(os.path.isfile, {binary, *self.weights.parts, *libraries, *named}))
        stamps = sorted((str(path), stamp.size, stamp.modified) for path, stamp in files.items() if stamp)
        return xxhash.xxh3_128_hexdigest(orjson.dumps([words, sorted(self._launch.env.items()), stamps]))

    async def _probe(self, server: Server, fingerprint: str) -> Abilities:
        window = self._metadata.get(f"{self._metadata.get('general.architecture')}.attention.sliding_window")
        length = PROBE_TOKENS
        if isinstance(window, int) and 0 < window < server.context:
            length = window + int(value_of(self._launch.args, "-ub", "--ubatch-size") or 512) + WINDOW_SLACK
            log.info("%s: trying whether snapshots work. This is done once.", self._name)
        try:
            length = max(min(length, server.context - 8), probe.SHORT + 1)
            abilities = await probe.probe(server.client, self._site.snapshots, length)
        except (RequestError, OSError) as error:
            log.warning("%s: snapshots could not be tried, and are off: %s", self._name, error)
            return Abilities(snapshots=False)
        probe.remember(self._site.state, fingerprint, abilities)
        return abilities

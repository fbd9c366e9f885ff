"""Starting a model's servers with the flags that suit what they turn out to be able to do."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from warmslot.backends.local.fingerprint import Fingerprint, LaunchFiles
from warmslot.checksums import digest
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp import sizing, wrapper
from warmslot.llamacpp.advice import Machine, advice
from warmslot.llamacpp.binary import Binary, command_of
from warmslot.llamacpp.capabilities import Capabilities, CapabilitiesFile, Feature
from warmslot.llamacpp.devices import placements, usable_cores, uses_gpu
from warmslot.llamacpp.flags import ENCODER_FLAGS, UserFlags, number_of, value_of
from warmslot.llamacpp.layout import Layout
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import RuntimeFolder
from warmslot.llamacpp.self_test import SHORT, SelfTest
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import Launch
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.provision.weights import Weights

log = logging.getLogger(__name__)

PROBE_TOKENS = 48
CPU_BATCH = 128
WINDOW_SLACK = 320
"""A sliding-window cache keeps a micro-batch more than its window, rounded up to 256."""
_KV_TYPE_FLAGS = ("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
QUANTIZED_KV = ["--cache-type-k", "q8_0", "--cache-type-v", "q8_0"]


@dataclass(frozen=True)
class RuntimePaths:
    """Where servers run."""

    runtime: RuntimeFolder
    snapshots: Path
    state: Path | None
    cache_memory: int

    folder: Path
    """What relative paths in a user's flags start from."""

    log_prompts: bool


@dataclass(frozen=True)
class RunningServers:
    servers: list[Server]
    capabilities: Capabilities
    capabilities_file: CapabilitiesFile

    fingerprint: str
    """Equal for servers whose snapshots mean the same."""

    identity: Fingerprint

    layout: Layout
    template: str | None
    marker: str
    default_max_tokens: int | None
    batch_tokens: int

    shift_tokens: int
    can_shift: bool

    placements: list[list[str]]
    """Each replica's flags for its devices or threads."""

    advice: list[str]
    """How the servers leave the machine's speed unused."""

    @property
    def has_changed(self) -> bool:
        """Whether a server was started from other files, or turned out to be another build, than `fingerprint` says."""
        return any(server.has_other_files or server.build != self.capabilities.build for server in self.servers)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self.servers))
        await self.identity.close()


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """llama-server reads flags from `LLAMA_ARG_*` too, where we would not see them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")} | dict(extra)


class Launcher:
    def __init__(self, name: str, config: ModelConfig, weights: Weights, binary: Binary, paths: RuntimePaths) -> None:
        self._name = name
        self._config = config
        self.weights = weights
        self._binary = binary
        self._paths = paths
        self._flags = UserFlags.parse(config.args)
        self._layout = config.layout
        self._marker = f"<__media_{secrets.token_hex(12)}__>"
        self._launch = Launch(model=name)
        self._metadata = weights.metadata
        self._template_args: list[str] = []
        self._placements: list[list[str]] = []
        self._kv_args: list[str] = []
        self._advice: list[str] = []
        self._launched_as: str | None = None
        self._template_files: dict[Path, bytes] = {}

    def can_launch_again(self, binary: Path) -> bool:
        """Whether no file has changed since its last launch."""
        return binary == self._binary.path and self._launched_as == self._files().by_version

    async def suits(self, hooks: HookRunner) -> bool:
        """Whether other plugins would have had the servers started just as they were."""
        return await self._configured(hooks) == self._launch

    async def launch(self, hooks: HookRunner) -> RunningServers:
        config, gpus = self._config, self._binary.gpus
        self._launch = await self._configured(hooks)
        self._placements = placements(config.replicas, gpus, config.devices, self._launch.args, usable_cores())
        self._template_args = self._plan_template()
        if not self._launched_as and self._gains_by_quantized_kv:
            self._kv_args = QUANTIZED_KV
            with contextlib.suppress(SetupError):  # Not every model's heads divide into blocks of 32.
                launched = await self._launch_servers()
                log.info(
                    "%s: using a q8_0 KV cache, with which this llama-server generates several times faster. "
                    "`-ctk f16 -ctv f16` in `args` undoes that.",
                    self._name,
                )
                return launched
            self._kv_args = []
        return await self._launch_servers()

    async def _launch_servers(self) -> RunningServers:
        self._identity = identity = Fingerprint(files := self._files(), self._paths.state)
        key = digest(files.by_date, self._metadata, self._launch.template, bool(self._template_args))
        stored = CapabilitiesFile(self._paths.state, key)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(identity.close)
            capabilities = stored.read() or Capabilities()
            first = await self._start(0, capabilities, on_failure)
            if not self._launched_as:
                lines, machine = list(first.log.lines), await Machine.inspect()
                self._advice = list(advice(machine, self._binary, lines, uses_gpu=self._uses_gpu))
                self._advice += self.weights.encoder.advice(self._launch.args) if self.weights.encoder else ()
            if capabilities == Capabilities() or capabilities.build != first.build:
                if not capabilities.snapshots:
                    first = await self._restart(first, Capabilities(), on_failure)
                if not (capabilities := await self._self_test(first, stored)).snapshots:
                    first = await self._restart(first, capabilities, on_failure)
            others = [await self._start(n, capabilities, on_failure) for n in range(1, self._config.replicas)]
            on_failure.pop_all()
        self._launched_as = files.by_version
        return RunningServers(
            servers=[first, *others],
            capabilities=self._with_flags(capabilities),
            capabilities_file=stored,
            fingerprint=identity.settle(first.build),
            identity=identity,
            layout=self._layout,
            template=self._launch.template,
            marker=first.props.get("media_marker", "<__media__>"),
            default_max_tokens=self._flags.default_max_tokens,
            batch_tokens=number_of(self._launch.args, "-b", "--batch-size", default=2048),
            shift_tokens=number_of(self._launch.args, "--cache-reuse"),
            can_shift=capabilities.rewinds and not self.weights.mmproj,
            placements=self._placements,
            advice=self._advice,
        )

    def _with_flags(self, capabilities: Capabilities) -> Capabilities:
        args = self._launch.args
        chosen = number_of(args, "-ub", "--ubatch-size")
        return replace(
            capabilities,
            max_checkpoints=sizing.checkpoints(self._metadata, args),
            micro_batch=chosen or 512,
            efficient_batch=chosen or (512 if self._binary.gpus else CPU_BATCH),
        )

    @property
    def _uses_gpu(self) -> bool:
        return uses_gpu(self._binary.gpus, self._config.devices, self._launch.args)

    @property
    def _gains_by_quantized_kv(self) -> bool:
        """It needs flash attention, and it slows a cold prompt, which is all that an embedding is."""
        args = self._launch.args
        is_users_choice = any(flag in args for flag in (*_KV_TYPE_FLAGS, *ENCODER_FLAGS, "--rpc"))
        has_flash_attention = value_of(args, "-fa", "--flash-attn") in (None, "on", "auto")
        return self._binary.converts_f16_slowly and has_flash_attention and not (self._uses_gpu or is_users_choice)

    async def _configured(self, hooks: HookRunner) -> Launch:
        args, env = list(self._flags.passed), dict(self._config.env)
        if encoder := self.weights.encoder:
            args += encoder.flags(self._flags.passed, self._config.context)
        launch = Launch(model=self._name, args=args, env=env, template=self._find_template())
        try:
            await hooks.run("configure_launch", launch=launch)
        except RequestError as error:
            raise SetupError(f"Model `{self._name}` did not start: {error}") from None
        return launch

    async def _restart(
        self, first: Server, capabilities: Capabilities, on_failure: contextlib.AsyncExitStack
    ) -> Server:
        await first.stop()
        return await self._start(0, capabilities, on_failure)

    async def _start(self, number: int, capabilities: Capabilities, on_failure: contextlib.AsyncExitStack) -> Server:
        env = environment(self._launch.env)
        # Slot debugging shows a reply's raw text in /slots, which only Warmslot can reach.
        env |= {"LLAMA_SERVER_SLOTS_DEBUG": "1", "LLAMA_MEDIA_MARKER": self._marker}
        argv = [
            *command_of(self._binary.path),
            *self._binary.log_flags,
            *self._shortcuts(),
            *self._model_args(),
            *self._template_args,
            *self._own_args(capabilities),
        ]
        argv += self._placements[number]
        name = self._name if self._config.replicas == 1 else f"{self._name}/{number}"
        log_file = self._paths.folder / self._flags.log_file if self._flags.log_file else None
        command = Command(argv, env, self._paths.folder, log_file, self._prepare, self._identity.files.have_changed)
        server = Server(name, command, self._paths.runtime.path, self._config.hang_seconds)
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
        if layout.unified or layout.slots == 1:
            args.append("--kv-unified")
        return [*args, *self._kv_args, *self._launch.args]

    def _shortcuts(self) -> list[str]:
        """Steps of the server's start that would change nothing. A user's flags come later, and prevail."""
        flags, args = self._binary.flags, []
        is_all_in_ram = not self._uses_gpu and "--rpc" not in self._launch.args
        if "--fit" in flags and self._layout.total and is_all_in_ram:
            args += ["--fit", "off"]
        if "--no-warmup" in flags and self._launched_as:
            args.append("--no-warmup")  # A request is waiting, and does the same.
        return args

    def _own_args(self, capabilities: Capabilities) -> list[str]:
        args = ["--alias", "model"]  # Without one, replies hold the file's path.
        if capabilities.snapshots:
            args += ["--cache-ram", "0", "--slot-save-path", str(self._paths.snapshots)]
        else:
            args += ["--cache-ram", str(self._paths.cache_memory // self._config.replicas // 1024**2)]
        if not capabilities.snapshots and Feature.PINS not in capabilities.lost:
            # Similarity would put a newcomer in another's slot without keeping what was there.
            args += ["--slot-prompt-similarity", "0"]
        if sizing.CHECKPOINT_FLAGS[0] in self._binary.flags and not value_of(
            self._launch.args, *sizing.CHECKPOINT_FLAGS
        ):
            args += [sizing.CHECKPOINT_FLAGS[0], str(sizing.checkpoints(self._metadata, self._launch.args))]
        if self._flags.prompts_folder and self._paths.log_prompts:
            args += ["--log-prompts-dir", self._flags.prompts_folder]
        elif self._flags.prompts_folder:
            log.warning("%s: --log-prompts-dir is ignored, as `log_prompts` is off.", self._name)
        optional = ("--no-cache-idle-slots", "--log-prefix", "--log-timestamps", "--slots")
        return [*args, *(flag for flag in optional if flag in self._binary.flags), "--log-colors", "off"]

    @property
    def _uses_jinja(self) -> bool:
        return "--no-jinja" not in self._launch.args

    def _find_template(self) -> str | None:
        flags = self._flags
        if flags.template_file:
            try:
                return (self._paths.folder / flags.template_file).read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise SetupError(f"Model `{self._name}`: can't read --chat-template-file: {error}") from None
        if flags.template:
            return flags.template if "{" in flags.template else None
        return self._metadata.get("tokenizer.chat_template")

    def _plan_template(self) -> list[str]:
        template, flags = self._launch.template, self._flags
        if template is None:
            return ["--chat-template", flags.template] if flags.template else []
        # Any template of ours would hide the second one that such a model has for tools.
        is_models_own = template == self._metadata.get("tokenizer.chat_template")
        if is_models_own and ("tokenizer.chat_template.tool_use" in self._metadata or "{" not in template):
            return []
        path = self._paths.runtime.path / f"{xxhash.xxh3_64_hexdigest(template.encode())}.jinja"
        self._template_files = {path: (wrapper.wrap(template) if self._uses_jinja else template).encode()}
        return ["--chat-template-file", str(path)]

    def _prepare(self) -> None:
        """Make what a server needs in the runtime folder, which may have been emptied since the last start."""
        self._paths.runtime.make()
        self._paths.snapshots.mkdir(mode=0o700, exist_ok=True)
        for path, text in self._template_files.items():
            if not path.exists() or path.read_bytes() != text:  # Another replica may be reading it.
                path.write_bytes(text)

    def _files(self) -> LaunchFiles:
        env, parts = self._launch.env, self.weights.parts
        return LaunchFiles(self._binary.path, self._model_args(), env, parts, self._paths.folder)

    async def _self_test(self, server: Server, stored: CapabilitiesFile) -> Capabilities:
        window = self._metadata.get(f"{self._metadata.get('general.architecture')}.attention.sliding_window")
        length = PROBE_TOKENS
        if isinstance(window, int) and 0 < window < server.context:
            length = window + number_of(self._launch.args, "-ub", "--ubatch-size", default=512) + WINDOW_SLACK
            log.info("%s: trying whether snapshots work. This is done once.", self._name)
        length = max(min(length, server.context - 16), SHORT + 8)
        is_wrapped = "--chat-template-file" in self._template_args and self._uses_jinja
        test = SelfTest(server, self._paths.snapshots, length, is_wrapped=is_wrapped)
        capabilities = await test.run()
        if test.is_conclusive:
            stored.write(capabilities)
        return capabilities

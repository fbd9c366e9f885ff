"""Starting a model's servers with the flags that suit what they turn out to be able to do."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from warmslot.cache.transfer import rates_file
from warmslot.checksums import CacheFile, digest
from warmslot.config.schema import GB, ModelConfig
from warmslot.errors import RequestError, SetupError
from warmslot.launch.command_line import CommandLine, RuntimePaths
from warmslot.launch.fingerprint import Fingerprint
from warmslot.launch.host import Host
from warmslot.launch.running import RunningServers
from warmslot.llamacpp import drafts, sizing
from warmslot.llamacpp.advice import advice, layer_advice
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.capabilities import Capabilities, CapabilitiesFile
from warmslot.llamacpp.encoders import MISRANKS
from warmslot.llamacpp.flags import (
    BATCH_FLAGS,
    DEFAULT_BATCH,
    DEFAULT_MICRO_BATCH,
    KEY_TYPE_FLAGS,
    MICRO_BATCH_FLAGS,
    UserFlags,
    number_of,
    value_of,
)
from warmslot.llamacpp.load_report import LoadReport
from warmslot.llamacpp.self_test import SelfTest
from warmslot.llamacpp.snapshot_test import SHORT
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import Launch
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.provision.weights import Weights

log = logging.getLogger(__name__)

MARKER = f"<__media_{secrets.token_hex(12)}__>"
"""Stands for an image. It is the same for every load, as a request's prompt may outlast one."""

PROBE_TOKENS = 96
"""Build 9222 makes no checkpoint in a prompt of under 64 tokens."""
CPU_BATCH = 128
WINDOW_SLACK = 320
"""A sliding-window cache keeps a micro-batch more than its window, rounded up to 256."""


def _aborts_on_a_shift(args: list[str]) -> bool:
    """Moving a token rotates its keys, which llama.cpp has no code to do in bf16."""
    return value_of(args, *KEY_TYPE_FLAGS) == "bf16"


class Launcher:
    _line: CommandLine

    def __init__(
        self, name: str, config: ModelConfig, weights: Weights, binary: Binary, paths: RuntimePaths, host: Host
    ) -> None:
        self._host = host
        self._name = name
        self._config = config
        self.weights = weights
        self._binary = binary
        self._paths = paths
        self._flags = UserFlags.parse(config.args)
        self._metadata = weights.metadata
        self._advice: list[str] = []
        self._launched_as: str | None = None

    def can_launch_again(self, binary: Path) -> bool:
        """Whether no file has changed since its last launch."""
        return binary == self._binary.path and self._launched_as == self._line.files().by_version

    async def suits(self, hooks: HookRunner) -> bool:
        """Whether other plugins would have had the servers started just as they were."""
        return await self._configured(hooks) == self._line.launch

    async def launch(self, hooks: HookRunner, *, is_shared: bool, may_draft: bool, taken: int) -> RunningServers:
        """`is_shared` is whether the servers must keep scopes apart. `taken` is the RAM that other models have."""
        quantized_kv = bool(self._launched_as) and self._line.quantizes_kv
        launch = await self._configured(hooks)
        if is_shared:
            for flag in drafts.pooling_flags(launch.args):
                message = "%s: %s would show one scope's text to another, so only %s makes drafts from text."
                log.warning(message, self._name, flag, drafts.PRIVATE_TYPE)
        self._line = CommandLine(
            self._config,
            launch,
            self.weights,
            self._binary,
            self._paths,
            self._host.memory(),
            taken=taken,
            is_shared=is_shared,
            may_draft=may_draft,
        )
        self._line.quantizes_kv = quantized_kv
        if not self._launched_as and self._line.gains_by_quantized_kv:
            self._line.quantizes_kv = True
            with contextlib.suppress(SetupError):  # Not every model's heads divide into blocks of 32.
                launched = await self._launch_servers()
                log.info(
                    "%s: using a q8_0 KV cache, with which this llama-server generates several times faster. "
                    "`-ctk f16 -ctv f16` in `args` undoes that.",
                    self._name,
                )
                return launched
            self._line.quantizes_kv = False
        return await self._launch_servers()

    async def _launch_servers(self) -> RunningServers:
        files = self._line.files()
        self._identity = identity = Fingerprint(files, self._paths.state)
        key = digest(files.by_date, self._metadata, self._line.launch.template, bool(self._line.template_args))
        stored = self._host.capabilities_file(self._paths.state, key)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(identity.close)
            capabilities = stored.read() or Capabilities()
            first = await self._start(0, capabilities, on_failure)
            if first.context < self._line.fit.floor and not self._line.fit.layout.unified:
                self._line.fix_context(self._line.fit.floor)  # Older builds divide `--fit-ctx` between the slots.
                first = await self._restart(first, capabilities, on_failure)
            # Clients and the scheduler rely on the context, so a server that has crashed comes back with the same.
            first.restart_flags = self._line.fix_context(first.context)
            if not self._launched_as:
                hardware = await self._host.hardware()
                self._advice = list(advice(hardware, self._binary, uses_gpu=self._line.uses_gpu))
            if capabilities == Capabilities() or capabilities.build != first.build:
                if self._line.has_ram_cache(capabilities):
                    first = await self._restart(first, Capabilities(), on_failure)
                capabilities = await self._self_test(first, stored)
                if self._line.has_ram_cache(capabilities):
                    first = await self._restart(first, capabilities, on_failure)
            others = [await self._start(n, capabilities, on_failure) for n in range(1, self._config.replicas)]
            on_failure.pop_all()
        self._launched_as = files.by_version
        reports = [LoadReport.of(server.log.start_lines) for server in (first, *others)]
        on_layers = dict.fromkeys(note for report in reports for note in layer_advice(report, first.context))
        return RunningServers(
            servers=[first, *others],
            capabilities=self._with_flags(capabilities),
            capabilities_file=stored,
            rates_file=self._rates_file(),
            fingerprint=identity.settle(first.build, self._line.geometry(capabilities, first.context)),
            identity=identity,
            layout=self._line.fit.layout,
            template=self._line.launch.template,
            template_digest=self._template_digest(),
            special_tokens=self.weights.special_tokens,
            marker=first.props.get("media_marker", "<__media__>"),
            default_max_tokens=self._flags.default_max_tokens,
            batch_tokens=number_of(self._line.launch.args, *BATCH_FLAGS, default=DEFAULT_BATCH),
            shift_tokens=number_of(self._line.launch.args, "--cache-reuse"),
            can_shift=self._can_shift(capabilities),
            shifts_context="--context-shift" in self._line.launch.args,
            has_ram_cache=self._line.has_ram_cache(capabilities),
            pools_drafts=self._line.pools_drafts,
            makes_drafts=self._line.makes_drafts,
            withholds_drafts=self._line.withholds_drafts,
            placements=self._line.placements,
            reports=reports,
            advice=[*self._advice, *on_layers, *self._memory_advice(first.context)],
        )

    def _memory_advice(self, context: int) -> Iterator[str]:
        wanted = self._line.fit.wanted
        if context < wanted:
            memory = self._host.memory()
            whose = "this machine" if memory.limit == memory.physical else "Warmslot's cgroup"
            yield (
                f"The context is {context:,} tokens, as {wanted:,} would not fit in the {memory.limit / GB:.1f} GB of "
                f"memory that {whose} has. `-ctk q8_0 -ctv q8_0` halves what a token takes."
            )

    def _rates_file(self) -> CacheFile:
        """For this model on these devices. Another build or flag changes its rates less than a guess would be off."""
        gpus = [gpu.description for gpu in self._binary.gpus] if self._line.uses_gpu else []
        key = digest(self.weights.model.name, self.weights.size, gpus, self._line.placements)
        return rates_file(self._paths.state, key)

    def _template_digest(self) -> str:
        launch = self._line.launch
        variables = value_of(launch.args, "--chat-template-kwargs")
        return digest(launch.template or self._flags.template, variables, "--no-jinja" in launch.args)

    def _can_shift(self, capabilities: Capabilities) -> bool:
        """Without snapshots, the server's RAM cache would hand shifted states to any request."""
        if self.weights.mmproj or _aborts_on_a_shift(self._line.launch.args):
            return False
        return capabilities.snapshots and capabilities.rewinds

    def _with_flags(self, capabilities: Capabilities) -> Capabilities:
        args = self._line.launch.args
        chosen = number_of(args, *MICRO_BATCH_FLAGS)
        micro_batch = chosen or DEFAULT_MICRO_BATCH
        window = sizing.window(self._metadata)
        return replace(
            capabilities,
            max_checkpoints=sizing.checkpoints(self._metadata, args),
            micro_batch=micro_batch,
            window=window,
            window_slack=sizing.window_slack(window, self._line.fit.layout, micro_batch),
            efficient_batch=micro_batch if chosen or self._line.uses_gpu else CPU_BATCH,
        )

    async def _configured(self, hooks: HookRunner) -> Launch:
        args = list(self._flags.passed)
        env = dict(self._config.env)
        if encoder := self.weights.encoder:
            args += encoder.flags(self._flags.passed, self._config.context)
            if encoder.misranks(args) and not self._config.ignore_token_types:
                raise SetupError(f"Model `{self._name}` did not start: {MISRANKS}")
        launch = Launch(model=self._name, args=args, env=env, template=self._find_template())
        try:
            await hooks.run("configure_launch", launch=launch)
        except RequestError as error:
            raise SetupError(f"Model `{self._name}` did not start: {error}") from None
        if hidden := [name for name in launch.env if name.startswith("LLAMA_ARG_")]:
            raise SetupError(f"Model `{self._name}` did not start: a plugin must give {hidden[0]} as a flag.")
        # With a full window cache, the server rewinds a slot without checking that the window's cells are still there.
        # A snapshot lacks them, and in a unified KV cache other slots overwrite them.
        if "--swa-full" in launch.args:
            log.info("%s: --swa-full is left out, as it gives wrong answers after an edit.", self._name)
            launch.args = [word for word in launch.args if word != "--swa-full"]
        if "--context-shift" in launch.args and _aborts_on_a_shift(launch.args):
            log.info("%s: replies end where the context does, as a bf16 KV cache can't be shifted.", self._name)
            launch.args = [word for word in launch.args if word != "--context-shift"]
        return launch

    async def _restart(
        self, first: Server, capabilities: Capabilities, on_failure: contextlib.AsyncExitStack
    ) -> Server:
        await first.stop()
        return await self._start(0, capabilities, on_failure)

    async def _start(self, number: int, capabilities: Capabilities, on_failure: contextlib.AsyncExitStack) -> Server:
        name = self._name if self._config.replicas == 1 else f"{self._name}/{number}"
        has_changed = self._identity.files.have_changed
        command = self._line.command(number, capabilities, MARKER, has_changed, is_again=bool(self._launched_as))
        server = self._host.server(name, command, self._paths.runtime.path, self._config.hang_seconds)
        on_failure.push_async_callback(server.stop)
        await server.start()
        return server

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

    async def _self_test(self, server: Server, stored: CapabilitiesFile) -> Capabilities:
        window = sizing.number(self._metadata, "attention.sliding_window")
        length = PROBE_TOKENS
        if 0 < window < server.context:
            micro_batch = number_of(self._line.launch.args, *MICRO_BATCH_FLAGS, default=DEFAULT_MICRO_BATCH)
            length = window + micro_batch + WINDOW_SLACK
            log.info("%s: trying whether snapshots work. This is done once.", self._name)
        length = max(min(length, server.context - 16), SHORT + 8)
        test = SelfTest(server, self._paths.snapshots, self._paths.state, length, is_wrapped=self._line.wraps_template)
        capabilities = await test.run()
        if test.is_conclusive:
            stored.write(capabilities)
        return capabilities

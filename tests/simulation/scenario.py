"""What a seed chooses before its run: the kind of server, the configuration, and which faults occur."""

import asyncio
import contextvars
from dataclasses import dataclass

from tests.simulation import template
from tests.simulation.process import SCOPE
from tests.simulation.server import MAX_CHECKPOINTS, STATE_BYTES, TOKEN_BYTES
from warmslot.config.schema import Config
from warmslot.config_loader import ResolvedConfig
from warmslot.llamacpp.capabilities import Capabilities, Feature, Resume
from warmslot.plugin import Plugin, Settings, Stop, hook
from warmslot.plugin_manager.discovery import ChosenPlugin
from warmslot.prefix.prefix import SHARED_SCOPE
from warmslot_plugins.affinity import Affinity, AffinitySettings
from warmslot_plugins.fair_share import FairShare, FairShareSettings

MODELS = ("first", "second")
SCOPES = ("ann", "bob", "eve")
SYSTEM_PROMPTS = ("", "Be brief. Be kind. .", "Use the tools well. " * 24, "Use the tools well. " * 15 + "Now!" * 60)
CONTEXT, BATCH, MICRO_BATCH = 1024, 128, 32
MAX_THOUGHTS = 5
WORLD = contextvars.ContextVar("world")
"""The run that a plugin is in."""


class PolicySettings(Settings):
    seconds: float
    """About what its hooks take."""


class Policy(Plugin):
    """It uses the hooks that move slots, as the built-ins do, but without their probes of the template."""

    settings: PolicySettings

    @hook
    def watch_reply(self):
        return lambda delta: (
            Stop("long", then_answer=True) if delta.generated > MAX_THOUGHTS and delta.reasoning else None
        )

    @hook
    async def rewrite_request(self, request):
        if request.scope == SHARED_SCOPE:  # A shared prompt has no client to say so.
            SCOPE.set(SHARED_SCOPE)

    @hook
    async def slot_granted(self, record, tokens):
        world = WORLD.get()
        world.note("granted", record.id, tokens)
        world.clock.announce("grant")
        await asyncio.sleep(self.settings.seconds / 10)

    @hook
    def request_ended(self, record):
        WORLD.get().counts["background pauses"] += record.pauses * (record.caller == "night")

    @hook
    async def turn_ended(self):
        await asyncio.sleep(self.settings.seconds)

    @hook
    async def plan_prefill(self, turn):
        await asyncio.sleep(self.settings.seconds)
        return f"{turn.prompt.text.rpartition(template.OPENING)[0]}{template.OPENING}{turn.reply.content}{template.END}"


@dataclass
class Scenario:
    capabilities: Capabilities
    token_seconds: float
    transfer_seconds: float
    models: tuple[str, ...]
    layout: dict
    cache: dict
    shared_prompts: list[str]
    hook_seconds: float

    patience: float
    """For a shutdown's waits. A short one stands for a step that takes over a minute."""

    quiet_seconds: float
    scopes: tuple[str, ...]

    cell_seconds: float = 0
    """What each token in an idle slot adds to each that is evaluated."""

    @classmethod
    def draw(cls, random):
        choice = random.choice
        live, saved = choice(
            [(Resume.ANYWHERE,) * 2, (Resume.CHECKPOINTS,) * 2] * 2 + [(Resume.CHECKPOINTS, Resume.END)]
        )
        lost = choice([[]] * 5 + [[Feature.SNAPSHOTS]] * 2 + [[Feature.SNAPSHOTS, Feature.SLOT_IDS]])
        lost = [*lost, *choice([[]] * 6 + [[Feature.PROGRESS], [Feature.RAW_REPLIES]]), Feature.EXACT_PROMPTS]
        return cls(
            capabilities=Capabilities(
                build="b1",
                lost=dict.fromkeys(lost, "simulated"),
                live=live,
                saved=saved,
                blocks=choice([True, True, False]),
                token_bytes=TOKEN_BYTES * choice([1, 1, 0.5]),
                state_bytes=STATE_BYTES,
                micro_batch=MICRO_BATCH,
            ),
            token_seconds=choice([0.001, 0.005, 0.02]),
            transfer_seconds=choice([0.002, 0.002, 0.05]),
            models=MODELS[: choice([1, 1, 1, 1, 2])],
            layout=draw_layout(random),
            cache={"memory": choice([24_000, 80_000, 10**7]), "disk": choice([0, 64_000, 10**7, 10**7])},
            shared_prompts=draw_shared_prompts(random),
            hook_seconds=choice([0, 0, 0.3]),
            patience=choice([0.003, 60]),
            quiet_seconds=choice([0.5, 4, 120]),
            scopes=SCOPES[: choice([1, 3, 3])],
        )

    @property
    def has_adapter(self):
        """A model with no snapshots has none, or the server's RAM cache would never be used."""
        return self.capabilities.snapshots

    def config(self, folder):
        flags = f"-b {BATCH} -ub {MICRO_BATCH} --ctx-checkpoints {MAX_CHECKPOINTS}"
        flags += " --lora adapter.gguf" * self.has_adapter
        model = {"hang_seconds": 4, "args": flags, **self.layout}
        config = {
            "models": {name: model | {"model": str(folder / f"{name}.gguf")} for name in self.models},
            "cache": self.cache | {"memory": self.cache["memory"] if self.capabilities.snapshots else 10**7},
            "state_dir": str(folder / "state"),
            "max_loaded_models": 1,
            "limits": {"drain_seconds": self.patience / 60},
        }
        plugins = [
            ChosenPlugin("policy", Policy, PolicySettings(seconds=self.hook_seconds), "", is_named=True),
            ChosenPlugin("affinity", Affinity, AffinitySettings(), "", is_named=False),
            ChosenPlugin("fair_share", FairShare, FairShareSettings(), "", is_named=False),
        ]
        shared = [{"messages": [{"role": "system", "content": text}]} for text in self.shared_prompts]
        return ResolvedConfig(
            config=Config.model_validate(config, context={"folder": folder}),
            folder=folder,
            plugins=dict.fromkeys(self.models, plugins),
            server_plugins=[],
            shared_prompts=dict.fromkeys(self.models, shared),
        )


def draw_layout(random):
    cache = random.choice(["context", "shared_context"])
    return {"slots": random.choice([1, 2, 2, 3, 4]), "replicas": random.choice([1, 1, 1, 2]), cache: CONTEXT}


def draw_shared_prompts(random):
    return random.sample(SYSTEM_PROMPTS[1:], random.choice([0, 0, 0, 1, 2]))

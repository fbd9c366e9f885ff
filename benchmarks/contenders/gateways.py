"""Gateways in front of llama-servers on their defaults, with whatever affinity each offers."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import UnableError
from benchmarks.packages import installed
from benchmarks.rig import Rig
from benchmarks.support import serving

QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1"}


def start_gateway(name: str, urls: Sequence[str], folder: Path) -> serving.Endpoint:
    programs, port, key = installed(name), serving.free_port(), f"sk-{secrets.token_hex()}"
    address = ["--host", "127.0.0.1", "--port", str(port)]
    routing = [*address, "--prometheus-host", "127.0.0.1", "--prometheus-port", str(serving.free_port())]
    routing += ["--worker-urls", *urls, "--policy", "cache_aware", "--log-level", "warn"]
    if name == "litellm":
        backends = [{"model": "openai/chat", "api_base": f"{url}/v1", "api_key": "none"} for url in urls]
        config = {
            "model_list": [{"model_name": "chat", "litellm_params": backend} for backend in backends],
            "litellm_settings": {"telemetry": False},
            "router_settings": {"optional_pre_call_checks": ["session_affinity"]},
        }
        (folder / "litellm.yaml").write_text(yaml.safe_dump(config))
        command = [programs / "litellm", "--config", folder / "litellm.yaml", *address]
        env = QUIET | {"LITELLM_MASTER_KEY": key}
        return serving.Endpoint(command, port, folder / "gateway.log", env, key, health="/health/liveliness")
    start = (
        [programs / "smg", "launch"] if name == "smg" else [programs / "python", "-m", "sglang_router.launch_router"]
    )
    return serving.Endpoint([*start, *routing], port, folder / "gateway.log", QUIET, health="/readiness")


class Gateway(Bare):
    def __init__(self, rig: Rig, folder: Path, name: str) -> None:
        super().__init__(rig, folder)
        self._name = name

    def launch(self) -> Iterator[serving.Endpoint]:
        if len(self.rig.names) > 1:
            raise UnableError("it does not load models")
        servers = [self.running.enter_context(server) for server in super().launch()]
        yield start_gateway(self._name, [server.url for server in servers], self.folder)

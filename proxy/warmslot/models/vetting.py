"""Finding why a model could not start, without loading it."""

from collections.abc import AsyncIterator
from pathlib import Path

from warmslot.config.schema import ModelConfig
from warmslot.errors import SetupError
from warmslot.launch.command_line import environment
from warmslot.launch.host import Host
from warmslot.llamacpp.binary import ask
from warmslot.llamacpp.devices import gpus_in, placements
from warmslot.llamacpp.flags import UserFlags
from warmslot.provision import gguf_files


async def faults(
    config: ModelConfig, binary: Path, folder: Path, host: Host | None = None
) -> AsyncIterator[tuple[str, str]]:
    """Each with the key that it is in."""
    host = host or Host()
    flags = UserFlags.parse(config.args)
    env = environment(config.env)
    if flags.passed:
        for refusal in await host.refusals(binary, flags.passed, env, folder):
            yield "args", refusal
    if flags.template_file and not (file := folder / flags.template_file).is_file():
        yield "args", f"--chat-template-file: no such file: {file}"
    if config.devices:
        try:
            placements(1, gpus_in(await ask(binary, ["--list-devices"], env)), config.devices, flags.passed, 1)
        except SetupError as error:
            yield "devices", str(error)


def files_named(config: ModelConfig, binary: Path | None, folder: Path) -> list[Path]:
    """Those whose change may mend a model that has failed."""
    names = [
        *gguf_files.parts(config.model or ""),
        config.mmproj,
        binary,
        UserFlags.parse(config.args).template_file,
        *(word for word in config.args if word.endswith(".gguf")),
    ]
    return [folder / name for name in names if name]

"""Finding why a model could not start, without loading it."""

from collections.abc import AsyncIterator
from pathlib import Path

from warmslot.config.schema import ModelConfig
from warmslot.errors import SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp.binary import ask
from warmslot.llamacpp.devices import gpus_in, placements
from warmslot.llamacpp.flag_check import refusals
from warmslot.llamacpp.flags import UserFlags


async def faults(config: ModelConfig, binary: Path, folder: Path) -> AsyncIterator[tuple[str, str]]:
    """Each with the key that it is in."""
    flags, env = UserFlags.parse(config.args), environment(config.env)
    for refusal in await refusals(binary, flags.passed, env, folder) if flags.passed else ():
        yield "args", refusal
    if flags.template_file and not (file := folder / flags.template_file).is_file():
        yield "args", f"--chat-template-file: no such file: {file}"
    if config.devices:
        try:
            placements(1, gpus_in(await ask(binary, ["--list-devices"], env)), config.devices, flags.passed, 1)
        except SetupError as error:
            yield "devices", str(error)

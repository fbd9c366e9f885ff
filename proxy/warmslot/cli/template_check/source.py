"""From what the user named to a chat template's source."""

from pathlib import Path

from warmslot.config.reference import is_model_file
from warmslot.config_loader import ResolvedConfig
from warmslot.errors import SetupError
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.metadata import read_metadata
from warmslot.provision import fetch_model


def read_template(target: str, setup: ResolvedConfig) -> str:
    """`target` is a configured model, a Hub reference, a GGUF file or a Jinja file."""
    if model := setup.config.models.get(setup.config.own_name(target) or ""):
        if not model.model:
            raise SetupError(f"`{target}` runs elsewhere. Run this command there, or name its template's file.")
        flags = UserFlags.parse(model.args)
        if flags.template_file:
            source = _read(setup.folder / flags.template_file)
        else:
            source = flags.template or _of_model(model.model)
    elif is_model_file(target) or _is_gguf(Path(target)):
        source = _of_model(target)
    elif Path(target).exists():
        source = _read(Path(target))
    else:
        names = ", ".join(setup.config.models) or "none; name a file with --config"
        raise SetupError(f"`{target}` is neither a file nor a configured model ({names}).")
    if "{" not in source:
        raise SetupError(f"{target} has no Jinja chat template.")
    return source


def _of_model(reference: str) -> str:
    return str(read_metadata(fetch_model(reference).model).get("tokenizer.chat_template", ""))


def _is_gguf(path: Path) -> bool:
    """Some tools keep models under a checksum, with no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is neither a GGUF file nor text.") from None

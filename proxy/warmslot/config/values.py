"""The kinds of value that the schema is made of."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from warmslot.provision import check_reference

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]?)(?:I?B)?", re.IGNORECASE)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) <= 65535) or "/" in host:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8080, not `{value}`")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def _from_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"no home folder is known for {path}") from None


def _reference(value: str, info: ValidationInfo) -> str:
    if value.startswith("hf:"):
        check_reference(value)
        return value
    path = _from_folder(Path(value), info)
    if not path.is_file():
        raise ValueError(f"no such file: {path}. Name a GGUF file, or hf:ORG/REPO[:QUANT].")
    return str(path)


def _words(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value.replace("\\\n", " "))
    if isinstance(value, list):
        return [str(word).lower() if isinstance(word, bool) else word for word in value]
    return value


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip())):
        raise ValueError(f"expected a size, such as 512MB or 20GB, not `{value}`")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Listen = Annotated[Address, BeforeValidator(parse_address, json_schema_input_type=str | int)]
LocalPath = Annotated[Path, AfterValidator(_from_folder)]
Reference = Annotated[str, AfterValidator(_reference)]
Words = Annotated[list[str], BeforeValidator(_words, json_schema_input_type=list[str | float] | str)]
Size = Annotated[int, Field(ge=0), BeforeValidator(_byte_count, json_schema_input_type=str | int)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]

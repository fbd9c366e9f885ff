"""A model's files, once they are on this machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from warmslot.llamacpp.encoders import Encoder
from warmslot.llamacpp.metadata import read_header, read_metadata, read_special_tokens
from warmslot.provision import fetch_model, gguf_files


@dataclass(frozen=True)
class Weights:
    model: Path
    mmproj: Path | None
    parts: list[Path]
    size: int
    metadata: dict[str, Any]

    sees: bool
    """A projector may be for audio alone."""

    encoder: Encoder | None
    special_tokens: frozenset[str] = frozenset()
    has_long_rope: bool = False

    @classmethod
    def fetch(cls, model: str, mmproj: str | None) -> Self:
        """Blocks, for as long as a download takes."""
        files = fetch_model(model, mmproj)
        weights = [files.model.with_name(name) for name in gguf_files.parts(files.model.name)]
        parts = [path for path in (*weights, files.mmproj) if path and path.exists()]
        for path in parts:
            gguf_files.check(path, is_thorough=True)
        size = sum(path.stat().st_size for path in parts)
        sees = bool(files.mmproj and read_metadata(files.mmproj).get("clip.has_vision_encoder"))
        metadata = read_metadata(files.model)
        encoder = Encoder.of(files.model, metadata)
        special_tokens = frozenset() if encoder else read_special_tokens(files.model)
        has_long_rope = any(read_header(path).has_long_rope for path in parts)
        return cls(files.model, files.mmproj, parts, size, metadata, sees, encoder, special_tokens, has_long_rope)

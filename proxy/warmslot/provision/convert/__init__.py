"""Turning a safetensors repository into a GGUF file, without torch. Only jobs import this package."""

import os

# Set before transformers is imported, which otherwise announces that torch is missing.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

from warmslot.provision.convert.pipeline import convert, convert_projector
from warmslot.provision.convert.source import UnconvertibleError

__all__ = ["UnconvertibleError", "convert", "convert_projector"]

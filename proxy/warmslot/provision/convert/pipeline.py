"""The steps of a conversion."""

import logging
from pathlib import Path

import gguf

from warmslot.errors import SetupError
from warmslot.provision import store
from warmslot.provision.convert import idefics3, llama, tensors, vocabulary
from warmslot.provision.convert.source import Source, UnconvertibleError
from warmslot.provision.files import staged
from warmslot.provision.hub import Repository

log = logging.getLogger(__name__)

MODEL_QUANT = "Q8_0"
PROJECTOR_QUANT = "F32"
"""A projector is small, and on some CPU builds any other type runs several times slower."""
TILED = "-TILED"


def convert(repository: Repository, quant: str | None) -> Path:
    """Convert the repository's language model into a file in the store, unless that has been done."""
    source = Source(repository)
    architecture = source.architecture()
    known = (llama.ARCHITECTURE, idefics3.ARCHITECTURE)
    if architecture not in known:
        raise UnconvertibleError(f"its architecture is {architecture}, not {' or '.join(known)}")
    sees = architecture == idefics3.ARCHITECTURE
    quant = quant or MODEL_QUANT
    target = _target(repository, "", quant)
    if store.vouches_for(target):
        return target

    config = idefics3.language_config(source.config()) if sees else source.config()
    writer = _writer(repository, "llama")
    llama.describe(writer, config)
    vocabulary.describe(writer, source.tokenizer(), config.vocab_size, source.stop_tokens())

    log.info("Downloading %s and converting it to %s. This is done once.", repository.name, quant)
    weights = llama.arrange(idefics3.language_weights(source.weights()) if sees else source.weights(), config)
    with staged(target) as scratch:
        tensors.write(writer, weights, quant, scratch)
    return target


def convert_projector(repository: Repository, quant: str | None) -> Path | None:
    """The same for its vision encoder. None if it has none that is known here."""
    source = Source(repository)
    if source.architecture() != idefics3.ARCHITECTURE:
        return None
    label = quant or PROJECTOR_QUANT
    quant = label.removesuffix(TILED)
    tiled = label.endswith(TILED)
    target = _target(repository, "mmproj-tiled-" if tiled else "mmproj-", quant)
    if store.vouches_for(target):
        return target

    config = source.config()
    writer = _writer(repository, "clip")
    idefics3.describe(writer, config, source.preprocessing(), tiled=tiled)

    log.info("Converting the projector of %s to %s. This is done once.", repository.name, quant)
    weights = idefics3.arrange(source.weights(), config)
    with staged(target) as scratch:
        tensors.write(writer, weights, quant, scratch)
    return target


def _target(repository: Repository, prefix: str, quant: str) -> Path:
    if quant not in tensors.FILE_TYPES:
        raise SetupError(
            f"{repository.name} has no GGUF file, and Warmslot converts only to "
            f"{', '.join(tensors.FILE_TYPES)}. Name one of those, or a GGUF repository that has {quant}."
        )
    return store.folder(repository.name) / f"{prefix}{repository.name.partition('/')[2]}-{quant}.gguf"


def _writer(repository: Repository, architecture: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(repository.name.partition("/")[2])
    return writer

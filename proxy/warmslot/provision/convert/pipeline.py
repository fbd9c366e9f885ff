"""The steps of a conversion."""

import logging
from pathlib import Path

import gguf

from warmslot.errors import SetupError
from warmslot.provision import store
from warmslot.provision.convert import llama, tensors, vocabulary
from warmslot.provision.convert.source import Source, UnconvertibleError
from warmslot.provision.files import staged
from warmslot.provision.jobs.hub import Repository

log = logging.getLogger(__name__)


def convert(repository: Repository, quant: str | None) -> Path:
    """Convert the repository into a file in the store, unless that has been done."""
    source = Source(repository)
    if (architecture := source.architecture()) != llama.ARCHITECTURE:
        raise UnconvertibleError(f"its architecture is {architecture}, not {llama.ARCHITECTURE}")
    quant = quant or "Q8_0"
    if quant not in tensors.FILE_TYPES:
        raise SetupError(
            f"{repository.name} has no GGUF file, and Warmslot converts only to "
            f"{', '.join(tensors.FILE_TYPES)}. Name one of those, or a GGUF repository that has {quant}."
        )
    name = repository.name.partition("/")[2]
    target = store.folder(repository.name) / f"{name}-{quant}.gguf"
    if store.vouches_for(target):
        return target

    config = source.config()
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(name)
    llama.describe(writer, config)
    vocabulary.describe(writer, source.tokenizer(), config.vocab_size, source.stop_tokens())

    log.info("Downloading %s and converting it to %s. This is done once.", repository.name, quant)
    weights = llama.arrange(source.weights(), config)
    with staged(target) as scratch:
        tensors.write(writer, weights, quant, scratch)
    return target

"""Fetch a model or a projector from the Hub, converting it if need be, and write its receipt."""

import logging
from pathlib import Path

from warmslot.config.reference import HubReference
from warmslot.errors import SetupError
from warmslot.provision import gguf_files, store
from warmslot.provision.child import serve_job
from warmslot.provision.files import exclusive
from warmslot.provision.gguf_files import Role
from warmslot.provision.hub import Repository
from warmslot.provision.store import Receipt

log = logging.getLogger(__spec__.name)


def download(repo: str, quant: str | None, role: str) -> None:
    receipt = Receipt(HubReference(repo, quant), Role(role))
    with exclusive(store.folder(repo)):
        if receipt.read() is None:
            receipt.write(_fetch(receipt.reference, receipt.role))


def _fetch(reference: HubReference, role: Role) -> list[Path]:
    repository = Repository(reference.repo)
    if offered := gguf_files.candidates(repository.files, role, reference.quant):
        chosen = gguf_files.choose(offered, reference, role)
        log.info("Downloading %s from %s", chosen, repository.name)
        files = [repository.download(part) for part in gguf_files.parts(chosen)]
        gguf_files.check(files[0])
        return files
    heads = gguf_files.draft_heads(repository.files)
    if role is Role.MODEL and heads and not any(file.endswith(".safetensors") for file in repository.files):
        raise SetupError(
            f"{repository.name} has no model, only draft heads for speculative decoding. "
            f"To fetch one all the same, write hf:{repository.name}:{heads[0]}"
        )
    may_see = "preprocessor_config.json" in repository.files and not gguf_files.candidates(repository.files, Role.MODEL)
    converted = _convert(repository, reference.quant, role) if role is Role.MODEL or may_see else None
    return [converted] if converted else []


def _convert(repository: Repository, quant: str | None, role: Role) -> Path | None:
    # transformers takes seconds to import, which a plain download need not pay.
    from warmslot.provision.convert import UnconvertibleError, convert, convert_projector

    try:
        return convert(repository, quant) if role is Role.MODEL else convert_projector(repository, quant)
    except UnconvertibleError as reason:
        raise SetupError(
            f"{repository.name} has no GGUF file, and Warmslot cannot convert it: {reason}. Name a GGUF "
            f"repository instead (see https://huggingface.co/models?other=base_model:quantized:"
            f"{repository.name}), or convert it with llama.cpp's convert_hf_to_gguf.py and name the file."
        ) from None


if __name__ == "__main__":
    serve_job(download)

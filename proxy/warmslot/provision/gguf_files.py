"""What can be told about GGUF files from their names and first bytes."""

import re
from enum import StrEnum
from pathlib import Path, PurePosixPath

from warmslot.config.reference import HubReference
from warmslot.errors import SetupError
from warmslot.llamacpp.metadata import read_header


class Role(StrEnum):
    MODEL = "model"
    PROJECTOR = "projector"


_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[ITP]?Q\d(?:_[A-Z0-9]+)*|B?FP?(?:16|32)|(?:MX|NV)FP\d(?:_MOE)?)(?![A-Z0-9])"
)
_PREFERRED = {
    Role.MODEL: ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"),
    Role.PROJECTOR: ("F16", "BF16", "Q8_0", "F32"),
}
_DRAFT_HEAD_MARKS = ("mtp-", "eagle3-", "dflash-", "dspark-")


def parts(name: str) -> list[str]:
    """Every part of the split file that `name` belongs to, in order; just `name` if it isn't split."""
    match = _PART.fullmatch(name)
    if not match or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def stem(name: str) -> str:
    return match["stem"] if (match := _PART.fullmatch(name)) else PurePosixPath(name).stem


def pair(models: list[Path], projectors: list[Path], *, is_own_folder: bool) -> dict[Path, Path]:
    """Each model's projector, among the files of one folder: one with the model's name, or else one with no name.

    With `is_own_folder`, the folder is made for one model, whose quantizations share a projector of any name.
    """
    preferred = _PREFERRED[Role.PROJECTOR]
    pairs = {}
    ranked = sorted(projectors, key=lambda file: (*preferred, quant(file.name)).index(quant(file.name)))
    is_alone = len({_base(model) for model in models}) == 1
    for model in models:
        named = [one for one in ranked if _base(one) and _base(model).startswith(_base(one))]
        others = [one for one in ranked if is_alone and (is_own_folder or not _base(one))]
        if offered := sorted(named, key=lambda one: -len(_base(one))) + others:
            pairs[model] = offered[0]
    return pairs


def _base(file: Path) -> str:
    """What a model's files have in common: `mmproj-Gemma-3-f16.gguf` gives `GEMMA3`."""
    return re.sub(r"MMPROJ|MODEL|GGML|[\W_]", "", _QUANT.sub("", stem(file.name).upper()))


def candidates(names: list[str], role: Role, wanted: str | None = None) -> list[str]:
    """The files of a repository that could play `role`, with a split file named by its first part.

    A draft head is among them only if `wanted` is its file name.
    """
    found = sorted({parts(name)[0] for name in names if _role(name) is role}, key=lambda name: (len(name), name))
    if role is not Role.MODEL:
        return found
    # With no model beside it, a file that has a head's mark inside its name is likely the model itself.
    passed_over = is_draft_head if all(map(may_be_draft_head, found)) else may_be_draft_head
    return [name for name in found if not passed_over(name) or wanted == PurePosixPath(name).name.upper()]


def draft_heads(names: list[str]) -> list[str]:
    return [PurePosixPath(name).name for name in names if _role(name) is Role.MODEL and is_draft_head(name)]


def is_draft_head(name: str) -> bool:
    """A draft head is a small file for speculative decoding, which is published beside its model."""
    return PurePosixPath(name).name.lower().startswith(_DRAFT_HEAD_MARKS)


def may_be_draft_head(name: str) -> bool:
    """Inside a name the case matters, as it does to llama.cpp: `-MTP-` marks a whole model that includes its head."""
    return is_draft_head(name) or any(mark in PurePosixPath(name).name for mark in _DRAFT_HEAD_MARKS)


def choose(offered: list[str], reference: HubReference, role: Role) -> str:
    """The candidate that the reference names by quantization or by file name, else the usual one."""
    for wanted in [reference.quant] if reference.quant else _PREFERRED[role]:
        for name in offered:
            if _answers_to(name, wanted):
                return name
    # New quantizations keep coming, so a tag may be any part of a name. `Q6_K` is still no part of `Q6_K_L`.
    for name in offered:
        if reference.quant and re.search(rf"(?<![A-Z0-9]){re.escape(reference.quant)}[./-]", name.upper()):
            return name
    if not reference.quant and len(offered) == 1:
        return offered[0]
    problem = f"has no {reference.quant} {role}" if reference.quant else f"has more than one {role}"
    labels = sorted({quant(name) or PurePosixPath(name).name for name in offered})
    raise SetupError(f"{reference.repo} {problem}. Write hf:{reference.repo}:QUANT with one of: {', '.join(labels)}")


def check(path: Path, *, is_thorough: bool = False) -> Path:
    """Check that `path` and its fellow parts are GGUF files, and give the one that llama-server opens.

    To be thorough is to see that they hold all their tensors.
    """
    files = [path.parent / name for name in parts(path.name)]
    for file in files:
        if _magic(file) != b"GGUF":
            raise SetupError(f"{file} is not a GGUF file. It may be another format, or a download that went wrong.")
        if is_thorough:
            read_header(file)
    return files[0]


def _magic(file: Path) -> bytes:
    try:
        if file.exists() and not file.is_file():
            raise SetupError(f"{file} is not a file. Name a .gguf file, or hf:ORG/REPO.")
        with file.open("rb") as stream:
            return stream.read(4)
    except FileNotFoundError:
        raise SetupError(f"{file} does not exist. Name a .gguf file, or hf:ORG/REPO.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}") from None


def _role(name: str) -> Role | None:
    base = PurePosixPath(name).name.lower()
    if not base.endswith(".gguf"):
        return None
    if "mmproj" in base:
        return Role.PROJECTOR
    # Calibration data is kept in GGUF files too.
    if "imatrix" in base and not quant(base):
        return None
    return Role.MODEL


def _answers_to(name: str, wanted: str) -> bool:
    label = quant(name)
    spellings = [label, label.removeprefix("UD-"), label.replace("F", "FP")] if label else []
    return wanted in (*spellings, PurePosixPath(name).name.upper())


def quant(name: str) -> str | None:
    labels: list[str] = _QUANT.findall(name.upper())
    return labels[-1].replace("FP16", "F16").replace("FP32", "F32") if labels else None

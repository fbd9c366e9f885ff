"""Models as Ollama names and describes them. None of this loads one."""

import contextlib
import datetime
import hashlib
import re

from warmslot.plugin import JSON, Call, ModelCard
from warmslot_plugins.ollama.bodies import ShowBody

TAG = ":latest"
_TEMPLATE = "tokenizer.chat_template"
_STARTED = datetime.datetime.now(datetime.UTC)
_NEVER = _STARTED + datetime.timedelta(days=100 * 365)
"""The CLI shows a time so far off as "Forever"."""
_FILE_TYPES = dict(
    enumerate(
        "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K IQ2_XXS "  # noqa: SIM905
        "IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - TQ1_0 TQ2_0 "
        "MXFP4_MOE NVFP4 Q1_0".split()
    )
)
"""By `general.file_type`. The `gguf` package has these too, but would bring numpy into the proxy."""


def own_name(name: str, call: Call) -> str:
    """Warmslot's name or alias for one of Ollama's, in which case does not matter and `:latest` may be left out."""
    known = [one for card in call.models.values() for one in (card.name, *card.aliases)]
    alike = (one for one in known if _tagged(one).lower() == _tagged(name).lower())
    return name if name in known or not name else next(alike, name.removesuffix(TAG))


async def tags(call: Call) -> JSON:
    """Aliases are listed too, since many clients offer only what is listed."""
    return {"models": [_entry(name, card) for card in call.models.values() for name in (card.name, *card.aliases)]}


async def ps(call: Call) -> JSON:
    """Warmslot knows neither when a model will make way for another, nor how much of it a GPU holds."""
    cards = [call.model(name) for name in call.loaded]
    unknown = {"expires_at": _NEVER, "size_vram": 0}
    return {"models": [_entry(card.name, card) | unknown | {"context_length": card.context} for card in cards]}


async def show(call: Call) -> JSON:
    sent = ShowBody.read(await call.json())
    card = call.model(own_name(sent.model or sent.name, call))
    entry = _entry(card.name, card)
    family = _family(card)
    info = {key: value for key, value in card.metadata.items() if not key.startswith(_TEMPLATE)}
    info["general.architecture"] = family
    if card.context:
        # Clients size their prompts by this, so it is the context that is served and not the one trained for.
        info[f"{family}.context_length"] = card.context
    # Continue fills in the middle only where the template has Go's `.Suffix`.
    remark = "{# Takes .Suffix #}" if "insert" in entry["capabilities"] else ""
    return {
        **{name: entry[name] for name in ("modified_at", "details", "capabilities")},
        "model_info": info,
        "template": remark + str(card.metadata.get(_TEMPLATE, "")),
        "parameters": f"num_ctx {card.context}" if card.context else "",
        "modelfile": "",
    }


def _tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else name + TAG


def _entry(name: str, card: ModelCard) -> JSON:
    size = 0
    modified = _STARTED
    with contextlib.suppress(OSError):  # A file may have gone since it was read.
        if stats := [file.stat() for file in card.files]:
            size = sum(stat.st_size for stat in stats)
            modified = datetime.datetime.fromtimestamp(stats[0].st_mtime, datetime.UTC)
    return {
        "name": _tagged(name),
        "model": _tagged(name),
        "modified_at": modified,
        "size": size,
        # Clients take it for an id. Hashing the files themselves would take minutes.
        "digest": hashlib.sha256(f"{card.name!r} {size} {card.files and modified}".encode()).hexdigest(),
        "capabilities": _capabilities(card),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": _family(card),
            # Some clients offer to send images only where they find `clip` here.
            "families": [_family(card), *["clip"] * card.vision],
            "parameter_size": str(card.metadata.get("general.size_label", "")),
            "quantization_level": _FILE_TYPES.get(card.metadata.get("general.file_type", -1), "unknown"),
        },
    }


def _family(card: ModelCard) -> str:
    return str(card.metadata.get("general.architecture", "unknown"))


def _capabilities(card: ModelCard) -> list[str]:
    metadata = card.metadata
    if f"{_family(card)}.pooling_type" in metadata:
        return ["embedding"]
    template = str(metadata.get(_TEMPLATE, ""))
    has = {
        "completion": True,
        # Clients hide a model that lacks this, so one whose file has not been seen is taken to have it.
        "tools": "tools" in template or f"{_TEMPLATE}.tool_use" in metadata or not metadata,
        "thinking": re.search("think|reasoning", template),
        "vision": card.vision,
        "insert": metadata.keys() & {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"},
    }
    return [name for name, evidence in has.items() if evidence]

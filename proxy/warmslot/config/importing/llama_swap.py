"""llama-swap's `config.yaml`."""

import re
from typing import Any

from warmslot.config.document import Document
from warmslot.config.importing import swap_schema
from warmslot.config.importing.draft import AskBinary, Draft
from warmslot.config.mistakes import ConfigError
from warmslot.config.values import is_llama_server, split_command, without_comments

MAX_TEXT = 100_000
"""Macros that repeat macros multiply."""
_MACRO = re.compile(r"\$\{([\w-]+)\}")


def convert(document: Document, ask_binary: AskBinary) -> Draft:
    if document.mistakes:
        raise ConfigError(document.mistakes)
    draft = Draft()
    source = document.validate(swap_schema.Config, document.data)
    draft.left_out += source.left_out()
    for name, raw in source.models.items():
        try:
            macros = {"MODEL_ID": name, "PORT": 0, "PID": 0} | source.macros | (raw.macros or {})
            expanded = _expand(raw.model_dump(exclude={"macros"}, exclude_unset=True, by_alias=True), macros)
            model = document.validate(swap_schema.Model, expanded, ("models", name))
            draft.models[name] = _entry(name, model, source, draft, ask_binary)
            draft.left_out += [f"{name}: {note}" for note in model.left_out()]
        except ValueError as error:
            draft.left_out.append(f"{name}: the whole model, since {error}")
    _share_binary(draft)
    _limit_loading(source, draft)
    _add_peers(source, draft)
    if source.api_keys:
        draft.shared["api_keys"] = _expand(source.api_keys, source.macros, strict=False)
    return draft


def _expand(value: Any, macros: dict[str, Any], *, strict: bool = True) -> Any:
    if isinstance(value, dict):
        return {str(_expand(key, macros)): _expand(item, macros) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, macros, strict=strict) for item in value]
    # A macro may use those defined before it, so the last is put in first.
    for name, replacement in reversed(macros.items()):
        if value == f"${{{name}}}":
            value = replacement
        elif isinstance(value, str):
            text = str(replacement).lower() if isinstance(replacement, bool) else str(replacement)
            if len(value) + value.count(f"${{{name}}}") * len(text) > MAX_TEXT:
                raise ValueError(f"its macros make more than {MAX_TEXT:,} characters")
            value = value.replace(f"${{{name}}}", text)
    if strict and isinstance(value, str) and (unknown := _MACRO.search(without_comments(value))):
        raise ValueError(f"no macro is named {unknown[1]}")
    return value


def _entry(
    name: str, model: swap_schema.Model, source: swap_schema.Config, draft: Draft, ask_binary: AskBinary
) -> dict[str, Any]:
    program, *args = split_command(model.cmd) or ["nothing"]
    if re.search(r"(?:^|[/\\])llama(?:\.exe)?$", program) and args[:1] == ["serve"]:
        del args[0]
    elif not is_llama_server(program):
        raise ValueError(f"it runs {program}, and Warmslot runs only llama-server. Start it yourself, and use `urls`.")
    env = dict(line.partition("=")[::2] for line in model.env)
    for variable in [variable for variable in env if variable.startswith("LLAMA_ARG_")]:
        try:
            args[:0] = ask_binary().setting(variable, env.pop(variable))[1]
        except ValueError as error:
            draft.left_out.append(f"{name}: {error}")
    seconds = int(model.ttl) if int(model.ttl) >= 0 else source.global_ttl
    keys = {
        "llama_server": program if re.search(r"[/\\]", program) and "warmslot-server" not in program else None,
        "aliases": [alias for alias in dict.fromkeys([*model.aliases, *model.filters.by_alias]) if alias != name],
        "env": env,
        "unload_after": seconds or None,
        "preload": bool({name, *model.aliases}.intersection(source.preloaded)),
        "plugins": {"parameters": rules} if (rules := model.filters.rules) else None,
    }
    entry = draft.entry(name, args, keys)
    if "model" not in entry:
        raise ValueError("its command has no -m or -hf")
    return entry


def _share_binary(draft: Draft) -> None:
    binaries = {entry.get("llama_server") for entry in draft.models.values()}
    if len(binaries) == 1 and None not in binaries:
        for entry in draft.models.values():
            draft.shared["llama_server"] = entry.pop("llama_server")


def _limit_loading(source: swap_schema.Config, draft: Draft) -> None:
    """Warmslot has one limit and no groups, so the limit is the most that could be loaded together."""
    sizes: dict[bool, list[int]] = {True: [], False: []}
    rest = set(draft.models)
    for group in source.groups.values():
        members = [draft.models[name] for name in group.members if name in draft.models]
        rest -= set(group.members)
        sizes[group.exclusive and not group.persistent].append(min(len(members), 1) if group.swap else len(members))
        if group.persistent and (len(members) == 1 or not group.swap):
            for entry in members:
                if "unload_after" not in entry:
                    entry["pinned"] = True
    draft.shared["max_loaded_models"] = max(sum(sizes[False]) + max([*sizes[True], int(bool(rest))]), 1)
    if source.groups:
        draft.left_out.append("groups: which models may run together. `max_loaded_models` and `pinned` come nearest.")


def _add_peers(source: swap_schema.Config, draft: Draft) -> None:
    for name, peer in source.peers.items():
        url, key = _expand([peer.proxy, peer.api_key], source.macros, strict=False)
        for model in peer.models:
            draft.models.setdefault(model, {"urls": [url]} | ({"api_key": key} if key else {}))
        draft.left_out += [f"{name}: {note}" for note in peer.left_out()]
        draft.left_out.append(f"{name}: this peer's models work only if llama-server or Warmslot is at the far end")

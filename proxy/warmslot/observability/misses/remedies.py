"""Remedies as YAML to paste, and asking the plugins for one."""

import math
from dataclasses import replace

import yaml

from warmslot.plugin import JSON, Change, Miss, Remedy
from warmslot.prompts.model import ServedModel


def to_paste(settings: JSON) -> str:
    """On one line, as a log line must be."""
    flow = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return f"`{flow.strip()[1:-1]}`"


async def with_plugins_remedy(miss: Miss, change: Change, model: ServedModel) -> Miss:
    async for name, remedy in model.hooks.answers("suggest_remedy", Remedy, change=change, model=model):
        words = ". ".join(filter(None, [f"set {to_paste({'plugins': {name: remedy.settings}})}", remedy.note]))
        hint = f"a setting of `{name}` that quotes the prompt. Set `log_prompts: true` to see it"
        return replace(miss, remedy=words, unquoted_remedy=hint if remedy.quotes else None)
    return miss

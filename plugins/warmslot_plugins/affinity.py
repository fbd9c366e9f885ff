"""Prefers the slot that holds most of a prompt, and spares conversations that are likely to return."""

from pydantic import PositiveFloat

from warmslot.plugin import Plugin, Settings, SlotOption, hook


class AffinitySettings(Settings):
    half_life: PositiveFloat = 1800
    """Seconds of silence after which a conversation is taken to be half as likely to return."""


class Affinity(Plugin):
    settings: AffinitySettings

    @hook
    def score_slot(self, option: SlotOption) -> float:
        prefill = (option.prompt_tokens - option.reused_tokens) * option.seconds_per_token
        chance_of_return: float = 0.5 ** (option.evicted_age / self.settings.half_life)
        return prefill + chance_of_return * option.recovery_seconds

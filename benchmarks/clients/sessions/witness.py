"""A plugin that keeps each request's prompt, as it was evaluated."""

from warmslot.plugin import ConfigPath, Plugin, Prompt, Request, Settings, hook


class WitnessSettings(Settings):
    folder: ConfigPath


class Witness(Plugin):
    settings: WitnessSettings

    @hook
    def watch_reply(self, request: Request, prompt: Prompt) -> None:
        (self.settings.folder / f"{request.id}.txt").write_text(prompt.text)

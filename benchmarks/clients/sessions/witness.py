"""A plugin that keeps each request's prompt, both as the client wrote it and as it was evaluated."""

from warmslot.plugin import ConfigPath, Model, Plugin, Prompt, Request, Settings, hook


class WitnessSettings(Settings):
    folder: ConfigPath


class Witness(Plugin):
    settings: WitnessSettings

    @hook(tryfirst=True)
    async def rewrite_request(self, request: Request, model: Model) -> None:
        (self.settings.folder / f"{request.id}.given").write_text(await model.render(request.body))

    @hook
    def watch_reply(self, request: Request, prompt: Prompt) -> None:
        (self.settings.folder / f"{request.id}.txt").write_text(prompt.text)

"""What is left of the `images` plugin when it is switched off: no file may be able to end a server."""

from warmslot.plugin import Erasure, Launch, Plugin, Request, hook
from warmslot_plugins.images import forms
from warmslot_plugins.images.preparing import Preparer
from warmslot_plugins.images.settings import ImagesSettings, UrlSettings
from warmslot_plugins.images.videos import Ffmpeg


class MediaBounds(Plugin):
    """Media within the limits goes on as it is. The rest is scaled down or refused, and no URL is fetched."""

    settings: ImagesSettings

    def setup(self) -> None:
        settings = self.settings.model_copy(update={"urls": UrlSettings(fetch=False)})
        self._preparer = Preparer(settings, keeps_originals=True)

    @hook
    def configure_launch(self, launch: Launch) -> None:
        self._preparer.ffmpeg = Ffmpeg.of_server(launch)

    @hook
    async def request_started(self, request: Request) -> None:
        if request.kind == "pooling":  # It does not meet `rewrite_request`.
            await self._preparer.prepare(request, forms.gather_pooling(request.body, self.settings.max_images), {})

    @hook
    async def rewrite_request(self, request: Request) -> None:
        if places := forms.gather_native(request, self.settings.max_images):
            await self._preparer.prepare(request, places, {})

    @hook
    def forget(self, erasure: Erasure) -> None:
        self._preparer.forget(erasure)

"""Gets every image to a model that can see it, in a form that the server reads as it was meant.

`forms` finds the images and puts them where their tags are. `preparing` has each one fetched (`fetching`) or
read (`payload`), normalised (`pixels`), and kept for later turns (`cache`). Audio and video take the same way,
but are only checked (`clips`).
"""

from collections.abc import Mapping

from warmslot.plugin import ModelCard, Plugin, Request, RequestError, hook
from warmslot_plugins.images import forms
from warmslot_plugins.images.preparing import Preparer
from warmslot_plugins.images.settings import ImagesSettings


class Images(Plugin):
    settings: ImagesSettings

    def setup(self) -> None:
        self._preparer = Preparer(self.settings)

    @hook
    def choose_model(self, request: Request, models: Mapping[str, ModelCard]) -> str | None:
        if models[request.model].vision or not forms.has_images(request):
            return None
        wanted = self.settings.vision_model
        card = next((card for card in models.values() if wanted == card.name or wanted in card.aliases), None)
        # Its card is not asked: that of a model which has yet to be downloaded shows no projector.
        if card and card.name != request.model:
            return card.name
        seeing = [card.name for card in models.values() if card.vision]
        if wanted:
            remedy = f"Its `vision_model`, `{wanted}`, {'has no projector' if card else 'is not a model'}."
        elif seeing:
            remedy = f"Name one that can ({', '.join(seeing)}), or set `vision_model` of the `images` plugin."
        else:
            remedy = "No model here has a projector (`mmproj`)."
        raise RequestError(
            f"Model `{request.model}` can't see images or video. {remedy}", code="no_vision", param="model"
        )

    @hook
    async def rewrite_request(self, request: Request) -> None:
        if places := forms.gather(request, self.settings.max_images):
            await self._preparer.prepare(request, places)

"""Converts images for the server, and sends them to a model that can see.

`forms` finds the images and puts them where their tags are. `preparing` has each one fetched (`fetching`) or
read (`payload`), normalised (`pixels`), and kept for later turns (`cache`). Audio and video take the same way,
but are only checked and bounded (`clips`, `videos`). A chat keeps what a URL first showed it (`mentions`).
What is old and can't be used becomes a note (`history`).
"""

from collections.abc import Mapping

from warmslot.plugin import (
    JSON,
    Model,
    ModelCard,
    Request,
    RequestError,
    Turn,
    attachments,
    hook,
    unless_refused,
)
from warmslot_plugins.images import forms, history
from warmslot_plugins.images.bounds import MediaBounds
from warmslot_plugins.images.preparing import Preparer


class Images(MediaBounds):
    def setup(self) -> None:
        self._preparer = Preparer(self.settings)
        self._model: Model | None = None

    @hook
    def model_started(self, model: Model) -> None:
        self._model = model
        self._kinds: dict[str, bool] = {}

    @hook
    def choose_model(self, request: Request, models: Mapping[str, ModelCard]) -> str | None:
        sees = models[request.model].vision
        request.state[self] = {"image_url": True} if sees else dict.fromkeys(history.SEEN, False)
        if sees:
            return None
        messages = request.messages if self.settings.stay_on_vision_model else history.this_turn(request.messages)
        if not forms.has_images(request, messages):
            return None
        wanted = self.settings.vision_model
        card = next((card for card in models.values() if wanted == card.name or wanted in card.aliases), None)
        # Its card is not asked: that of a model which has yet to be downloaded shows no projector.
        if card and card.name != request.model:
            return card.name
        if not forms.has_new_images(request):
            return None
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
        history.leave_out_unusable(request, self.settings.max_images)
        places = forms.gather(request, self.settings.max_images)
        for attachment in history.old_media(request):
            if not await self._takes(attachment.part, request):
                history.leave_out(attachment, request, "this model can't take it")
        if not places:
            return
        held = {id(one.part.get(one.part["type"])): one for one in attachments(request.messages)}
        if request.kind == "chat":
            # A part that has become a note no longer holds its place.
            places = [place for place in places if id(place.holder) in held]
        await self._preparer.prepare(request, places, {key: one for key, one in held.items() if not one.is_new})

    @hook
    def turn_ended(self, turn: Turn) -> None:
        self._preparer.shown.answered(turn)

    async def _takes(self, part: JSON, request: Request) -> bool:
        """A card tells whether a model sees. Only a trial tells whether it hears, or its server takes video."""
        kind = part["type"]
        known = request.state.get(self, {})
        model = self._model
        if kind in known or not model:
            return bool(known.get(kind, True))
        if kind not in self._kinds:
            self._kinds[kind] = await _renders(part, model) or not await _renders({"type": "text", "text": "Hi"}, model)
        return self._kinds[kind]


async def _renders(part: JSON, model: Model) -> bool:
    return await unless_refused(model.render({"messages": [{"role": "user", "content": [part]}]})) is not None

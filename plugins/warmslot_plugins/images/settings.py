"""The `images` plugin's settings."""

from typing import Annotated

from pydantic import Field, IPvAnyNetwork, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from warmslot.plugin import ConfigPath, Settings

MEGABYTE = 1024**2


class UrlSettings(Settings):
    fetch: bool = True
    """False refuses every http(s) URL."""

    folder: ConfigPath | None = None
    """The folder for URLs such as `file://sea.png`. Any client can show its files to the model."""

    allow: list[IPvAnyNetwork] = Field(default_factory=list)
    """Addresses or networks that may be reached although they are not public."""

    seconds: PositiveFloat = 10
    """The time allowed for one download."""

    redirects: NonNegativeInt = 3
    """How many a download may follow."""

    keep_seconds: NonNegativeFloat = 3600
    """The longest that a download is reused, if its caching headers allow reuse."""


class ImagesSettings(Settings):
    vision_model: str | None = None
    """The model that answers when a request has images and the named model can't see."""

    stay_on_vision_model: bool = False
    """Whether it also answers later turns, for as long as their history holds an image."""

    max_pixels: Annotated[int, Field(ge=64)] = 1024 * 1024
    """Larger images are scaled down. Some projectors abort the server a little above the default."""

    # Pillow itself opens nothing much above 178 million.
    max_source_pixels: Annotated[int, Field(ge=1, le=178_000_000)] = 80_000_000
    """Larger images are refused before they are decoded."""

    max_megabytes: PositiveFloat = 32
    """The limit for one image file."""

    max_images: PositiveInt = 256
    """The limit for a request with its history, and for a video's frames."""

    max_video_megabytes: PositiveFloat = 16
    """A video is scaled down until its decoded frames fit in this. They also count against `limits.body`."""

    max_audio_minutes: PositiveFloat = 60
    """The limit for a request's recordings. The server holds them decoded, however small their files are."""

    max_total_megabytes: PositiveFloat = 90
    """The limit for a request's converted images and clips. llama-server takes no body above 100."""

    cache_megabytes: NonNegativeFloat = 128
    """Memory for keeping converted images for later turns."""

    urls: UrlSettings = Field(default_factory=UrlSettings)

    @property
    def max_bytes(self) -> int:
        return round(self.max_megabytes * MEGABYTE)

    @property
    def max_clip_bytes(self) -> int:
        """A clip may fill the request's whole allowance of base64."""
        return round(self.max_total_megabytes * MEGABYTE * 3 / 4)

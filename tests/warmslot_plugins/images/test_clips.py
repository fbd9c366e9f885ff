import struct

import pytest

from benchmarks.support.pictures import b64, file_of, noise, opened, part, showing, uri
from tests.support.clips import audio_part, sound, video, video_part, write_ffmpeg
from tests.support.gallery import Gallery
from warmslot.plugin import Launch, Request, RequestError
from warmslot_plugins.images import Images
from warmslot_plugins.images.bounds import MediaBounds
from warmslot_plugins.images.clips import kind_of
from warmslot_plugins.images.settings import ImagesSettings


async def prepared(*parts, plugin=Images, **settings):
    request = Request(body={"messages": [showing(*parts)]})
    images = plugin(ImagesSettings(**settings), None)
    images.configure_launch(Launch(model="see"))
    await images.rewrite_request(request)
    return request.messages[0]["content"]


def linked(url):
    return {"type": "video_url", "video_url": {"url": url}}


async def test_a_clip_reaches_the_server_as_plain_base64_with_no_url_beside_it():
    both = {"type": "video_url", "video_url": {"data": f"data:video/mp4;base64,{b64(video(1))}", "url": "file:a"}}
    bare = {"type": "input_audio", "input_audio": b64(sound(1)).replace("+", "-")}
    assert await prepared(both, bare) == [video_part(video(1)), audio_part(sound(1))]


@pytest.mark.parametrize(
    ("part", "code"),
    [
        (audio_part(file_of(noise(1))), "invalid_audio"),
        (audio_part(video(1)), "invalid_audio"),
        (video_part(file_of(noise(1), "GIF")), "invalid_video"),
        (video_part(file_of(noise(1), "AVIF")), "invalid_video"),
        (video_part(b"#EXTM3U\n#EXTINF:1,\na.ts\n"), "invalid_video"),
        ({"type": "input_video", "input_video": {"data": 1}}, "invalid_video"),
        (linked("file:a.mp4"), "image_url_refused"),
    ],
    ids=range(7),
)
async def test_a_part_must_hold_its_own_kind(part, code):
    param = f"messages[0].content[1].{part['type']}"
    with pytest.raises(RequestError) as refusal:
        await prepared(video_part(video(1)), part)
    assert (refusal.value.code, refusal.value.param) == (code, param)


async def test_a_url_has_the_guards_of_an_images():
    with Gallery() as gallery:
        with pytest.raises(RequestError, match="not public"):
            await prepared(linked(gallery.url))
        with pytest.raises(RequestError, match="limit of 2"):
            await prepared(
                *(linked(f"{gallery.url}/{n}") for n in range(3)), max_images=2, urls={"allow": ["127.0.0.1"]}
            )
        assert not gallery.connections


async def test_clips_are_bounded_by_the_requests_total_and_not_as_images():
    assert len(await prepared(*(audio_part(sound(n)) for n in range(3)), max_images=2, max_megabytes=0.001)) == 3
    with pytest.raises(RequestError, match=r"limit of 0\.05 MB"):
        await prepared(*(audio_part(sound(n)) for n in range(3)), max_total_megabytes=0.05)


@pytest.mark.parametrize("form", ["chat", "completion"])
async def test_a_videos_decoded_frames_are_counted_and_bounded(tmp_path, form):
    async def held(**settings):
        bodies = {"chat": {"messages": [showing(video_part(video(1)))]}}
        bodies["completion"] = {"prompt": {"prompt_string": "<__media__>", "multimodal_data": [b64(video(1))]}}
        images, sizes = Images(ImagesSettings(**settings), None), []
        images.configure_launch(Launch(model="see", args=["--video-ffmpeg-dir", str(write_ffmpeg(tmp_path))]))
        await images.rewrite_request(Request(body=bodies[form], kind=form, hold=sizes.append))
        return sizes

    assert await held() == [6 * 64 * 64 * 3]
    with pytest.raises(RequestError, match="more than 5 frames"):
        await held(max_images=5)
    with pytest.raises(RequestError, match="limit of 100 pixels"):
        await held(max_source_pixels=100)


def test_clips_are_told_from_images_in_multimodal_data():
    assert [kind_of(b64(file)) for file in (sound(1), video(1))] == ["audio", "video"]
    assert not any(kind_of(b64(noise(1), kind)) for kind in ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "HEIF"))


def slow_wav(minutes):
    """At one sample a second, which the server resamples to 16,000."""
    return sound(1)[:24] + struct.pack("<IIHH4sI", 1, 2, 2, 16, b"data", 120 * minutes) + bytes(120 * minutes)


def flac_header(minutes):
    facts = 16000 << 44 | 15 << 36 | 16000 * 60 * minutes
    return b"fLaC\x80\0\0\x22" + struct.pack(">HH6xQ16x", 4096, 4096, facts)


def silent_mp3(minutes):
    """Frames of 72 ms, at 8 kbit a second."""
    return (b"\xff\xe3\x18\xc0" + bytes(68)) * round(minutes * 60 / 0.072)


@pytest.mark.parametrize("plugin", [Images, MediaBounds])
@pytest.mark.parametrize("recording", [slow_wav, flac_header, silent_mp3])
async def test_audio_is_bounded_by_the_time_that_it_stands_for(recording, plugin):
    clip = recording(2)
    assert await prepared(audio_part(clip), plugin=plugin, max_audio_minutes=3) == [audio_part(clip)]
    with pytest.raises(RequestError, match="past the limit of 3 minutes"):
        await prepared(audio_part(clip), audio_part(clip), plugin=plugin, max_audio_minutes=3)


async def test_with_the_plugin_off_only_an_image_beyond_the_limits_is_changed():
    small, large = (uri(noise(1, size), "BMP") for size in ((8, 8), (64, 64)))
    kept, scaled = await prepared(part(small), part(large), plugin=MediaBounds, max_pixels=256)
    assert kept == part(small)
    assert opened(scaled["image_url"]["url"]).size == (16, 16)

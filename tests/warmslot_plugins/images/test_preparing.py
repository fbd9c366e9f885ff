import asyncio
import copy
import subprocess
import sys
import threading

import pytest

from benchmarks.support.pictures import b64, file_of, noise, opened, part, showing, uri
from benchmarks.support.templates import assistant, user
from tests.support.gallery import Gallery
from warmslot.plugin import ModelCard, Picture, Request, RequestError, attachments
from warmslot.testing import Harness
from warmslot_plugins.images import Images, pixels
from warmslot_plugins.images.cache import ENTRY_BYTES, MediaCache
from warmslot_plugins.images.settings import ImagesSettings

MOVING = ["GIF", "PNG", "WEBP", "TIFF"]


def plugin(**settings):
    return Images(ImagesSettings(**settings), None)


async def decoded(images, *pieces, scope=""):
    request = Request(body={"messages": [showing(*pieces)]}, scope=scope)
    await images.rewrite_request(request)
    assert all(isinstance(one["image_url"]["url"], Picture) for one in copy.deepcopy(request.messages)[0]["content"])
    return request.notes.get("images_decoded", 0)


async def test_a_picture_is_decoded_once_for_each_scope_even_when_asked_for_together():
    images = plugin()
    assert sum(await asyncio.gather(*(decoded(images, noise(1), noise(1), noise(2)) for _ in range(3)))) == 2
    assert await decoded(images, noise(2), noise(3)) == 1
    assert await decoded(images, noise(2), scope="other") == 1


async def test_the_loop_runs_while_a_picture_is_decoded_and_one_waiter_may_leave(monkeypatch):
    begun, may_end, normalise = threading.Event(), threading.Event(), pixels.normalise

    def slowly(*arguments):
        begun.set()
        assert may_end.wait(20)
        return normalise(*arguments)

    monkeypatch.setattr(pixels, "normalise", slowly)
    images = plugin()
    leaving, staying = (asyncio.create_task(decoded(images, noise(1))) for _ in range(2))
    await asyncio.to_thread(begun.wait)
    leaving.cancel()
    await asyncio.wait([leaving])
    may_end.set()
    assert await staying == 0


def served(image, headers):
    def page(handler):
        handler.send_response_only(200)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(file_of(image))

    return page


NOON = "Mon, 01 Jun 2026 12:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "seconds", "fetches"),
    [
        ({"Cache-Control": "public, Max-Age=600"}, 3600, 1),
        ({"Cache-Control": "max-age=600"}, 0, 2),
        ({"Cache-Control": "max-age=600", "Age": "600"}, 3600, 2),
        ({"Cache-Control": "max-age=600, no-store"}, 3600, 2),
        ({"Cache-Control": "no-cache", "Last-Modified": NOON}, 3600, 2),
        ({"Cache-Control": "max-age=soon"}, 3600, 2),
        ({"Date": NOON, "Expires": "Mon, 01 Jun 2026 13:00:00 GMT"}, 3600, 1),
        ({"Date": NOON, "Expires": "0"}, 3600, 2),
        ({"Date": NOON, "Last-Modified": "Sun, 31 May 2026 12:00:00 GMT"}, 3600, 1),
        ({"Date": NOON, "Last-Modified": NOON}, 3600, 2),
        ({}, 3600, 2),
    ],
    ids=str,
)
async def test_a_url_is_fetched_again_as_its_caching_headers_say(headers, seconds, fetches):
    images = plugin(urls={"allow": ["127.0.0.1"], "keep_seconds": seconds})
    with Gallery() as gallery:
        gallery.pages["/a"] = served(noise(1), headers)
        for _ in range(2):
            await decoded(images, part(f"{gallery.url}/a"), part(f"{gallery.url}/a"))
    assert len(gallery.requests) == fetches


def test_each_chat_keeps_the_picture_that_it_began_with():
    harness = Harness(Images, {"urls": {"allow": ["127.0.0.1"]}}, models=[ModelCard(name="see", vision=True)])

    def shown(messages, reply="OK"):
        parts = attachments(harness.chat(messages, reply).request.messages)
        return [opened(one.part["image_url"]["url"]).width for one in parts]

    with Gallery() as gallery:
        question = showing(part(f"{gallery.url}/camera"), "What is it?")
        for width, reply in ((10, "A cat."), (20, "A dog."), (30, "Nothing.")):
            gallery.pages["/camera"] = served(noise(1, (width, 8)), {"Cache-Control": "no-store"})
            assert shown([question], reply) == [width]
        assert shown([question, assistant("A dog."), user("Sure?")]) == [20]
        assert shown([question, assistant("A cat."), copy.deepcopy(question)]) == [10, 30]
        assert len(gallery.requests) == 4


@pytest.mark.parametrize(
    ("file", "repairs"),
    [
        *((file_of(noise(1), kind, save_all=True, append_images=[noise(2)]), ["frames_dropped"]) for kind in MOVING),
        (file_of(noise(1, (200, 200))), ["image_shrunk"]),
        (file_of(noise(1, (80, 80))), []),
    ],
    ids=range(6),
)
async def test_dropped_frames_and_heavy_shrinking_are_reported_on_every_turn(file, repairs):
    images = plugin(max_pixels=64 * 64)
    for _ in range(2):
        await images.rewrite_request(request := Request(body={"messages": [showing(part(b64(file)))]}))
        assert request.notes.get("repaired", {}) == {name: ["messages[0].content[0].image_url"] for name in repairs}


async def test_the_cache_keeps_what_was_used_last_within_its_bound():
    cache, made = MediaCache(2 * (ENTRY_BYTES + 1)), []

    async def use(name):
        async def make():
            made.append(name)
            return Picture(name, "", (1, 1)), 3600

        assert await cache.get(("", name.encode()), make) == name

    for name in ["a", "b", "a", "c", "z" * 5000, "a", "b"]:
        await use(name)
    assert ([name[0] for name in made], cache.size) == (list("abczb"), 2 * (ENTRY_BYTES + 1))


async def test_work_that_nobody_waits_for_is_dropped():
    cache, making = MediaCache(10**6), asyncio.get_running_loop().create_future()
    waiter = asyncio.create_task(cache.get(("", b"a"), lambda: making))
    for _ in range(3):
        await asyncio.sleep(0)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert making.cancelled()


async def test_a_requests_pictures_are_bounded_in_sum():
    with pytest.raises(RequestError, match=r"content\[\d\].image_url.* past the limit of 0.04 MB"):
        await decoded(plugin(max_total_megabytes=0.04), *[noise(1)] * 3)


async def test_the_pictures_of_embeddings_and_decisions_have_the_same_limits():
    def pooling(image):
        inputs = ["Text", {"prompt_string": "<__media__>", "multimodal_data": [b64(image)]}]
        return Request(body={"input": inputs}, kind="pooling"), Request(body={"images": [uri(image)]}, kind="pooling")

    images = plugin(max_pixels=64, max_source_pixels=64 * 64)
    embedding, decision = pooling(noise(1))
    for request in (embedding, decision):
        await images.request_started(request)
    (bare,), (whole,) = embedding.body["input"][1]["multimodal_data"], decision.body["images"]
    assert (opened(bare).size, whole) == ((8, 8), f"data:image/png;base64,{bare}")
    for request in pooling(noise(1, (65, 65))):
        with pytest.raises(RequestError, match="limit of 4096 pixels"):
            await images.request_started(request)


async def test_sound_in_multimodal_data_is_left_alone():
    sound = b64(b"RIFF\0\0\0\0WAVEfmt ")
    request = Request(body={"prompt": "a", "multimodal_data": [sound]}, kind="completion")
    await plugin().rewrite_request(request)
    assert request.body["prompt"]["multimodal_data"] == [sound]


@pytest.mark.parametrize(
    ("wanted", "names", "remedy"),
    [
        (None, ["chat"], "No model here has a projector"),
        (None, ["chat", "see"], r"Name one that can \(see\)"),
        ("sea", ["chat", "see"], "`sea`, is not a model"),
        ("chat", ["chat"], "`chat`, has no projector"),
    ],
)
def test_with_no_model_to_see_the_refusal_says_what_to_do(wanted, names, remedy):
    cards = {name: ModelCard(name=name, vision=name == "see") for name in names}
    with pytest.raises(RequestError, match=remedy):
        plugin(vision_model=wanted).choose_model(Request(body={"messages": [showing(noise(1))]}, model="chat"), cards)


def test_pillow_is_not_loaded_until_an_image_comes():
    code = "import sys, warmslot_plugins; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

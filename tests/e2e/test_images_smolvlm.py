"""The real SmolVLM, converted from its `hf:` reference. Encoding is slow, so there are only two pictures."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.support import models
from benchmarks.support.pictures import b64, file_of, part, showing, uri
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import reused, user
from tests.support.gallery import Gallery

pytestmark = pytest.mark.slow

QUESTION = "What color is this image? Answer in one word."
RED = Image.new("RGB", (96, 64), (220, 20, 20))
PICTURE_TOKENS = 64


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    models.vision_model()  # The first download must not count against the time to start.
    model = {"model": models.SMOLVLM, "slots": 2, "context": 1024, "args": ["--threads", "1"]}
    plugins = {"images": {"urls": {"allow": ["127.0.0.1"]}}}
    with Warmslot(tmp_path_factory.mktemp("smolvlm"), model, plugins=plugins) as warmslot:
        yield warmslot


def said(answer):
    text = answer["content"] if "content" in answer else answer["choices"][0]["message"]["content"]
    return text.strip(" .").lower()


def test_it_names_the_colour_through_each_form_and_encodes_the_picture_once(warmslot):
    def chat(message, **fields):
        return warmslot.chat([message], max_tokens=3, **fields)

    def complete(prompt, **fields):
        return warmslot.ok("/completion", {"prompt": prompt, "n_predict": 3, "temperature": 0} | fields)

    raw = f"<|im_start|>User: {{}}{QUESTION}<end_of_utterance>\nAssistant:"
    image_data = [{"id": 7, "data": b64(RED, "BMP")}, {"id": 8, "data": b64(Image.new("RGB", (9, 9), "blue"))}]
    with Gallery() as gallery:
        gallery.pages["/red"] = file_of(RED, "TIFF")
        answers = [
            chat(showing(part(uri(RED, "WEBP", lossless=True)), QUESTION)),
            chat(showing({"type": "image_url", "image_url": uri(RED, "GIF")}, QUESTION)),
            chat(showing(part(f"{gallery.url}/red"), QUESTION)),
            chat(user(f"[img-7]{QUESTION}"), image_data=image_data),
            chat(user(QUESTION), image_data=image_data[:1]),
            complete(raw.format("[img-7]"), image_data=image_data),
            complete({"prompt_string": raw.format("<__media__>"), "multimodal_data": [b64(RED, "BMP")]}),
        ]
    assert [said(answer) for answer in answers] == ["red"] * 7
    assert [reused(answer) > PICTURE_TOKENS for answer in answers] == [False] + [True] * 6


def test_a_rotated_photograph_in_a_tool_result_arrives_upright(warmslot):
    photograph = Image.new("RGB", (512, 384), (30, 60, 220))
    ImageDraw.Draw(photograph).text((256, 192), "9861", "white", ImageFont.load_default(160), anchor="mm")
    # Upside down, these digits read 1986.
    result = showing(part(uri(photograph.rotate(180), "JPEG", orientation=3)), role="tool") | {"tool_call_id": "c"}
    call = {"id": "c", "type": "function", "function": {"name": "camera", "arguments": "{}"}}
    history = [user("Take a photograph."), {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    assert "9861" in said(warmslot.chat([*history, user("What number is in the image?")], max_tokens=16))
    colour = warmslot.chat([*history, user("What color is the background? Answer in one word.")], max_tokens=3)
    assert (said(colour), reused(colour) > PICTURE_TOKENS) == ("blue", True)

import pytest

from benchmarks.support.pictures import noise, part, showing
from benchmarks.support.templates import assistant, call, result, user
from tests.support.gallery import Gallery
from warmslot.plugin import ModelCard, Request, RequestError, attachments
from warmslot_plugins.images import Images
from warmslot_plugins.images.settings import ImagesSettings

CARDS = {"chat": ModelCard(name="chat"), "see": ModelCard(name="see", vision=True)}
CALL = assistant("", tool_calls=[call("{}")])


def plugin(**settings):
    return Images(ImagesSettings(**settings), None)


def chat(*messages, model="chat"):
    return Request(body={"messages": list(messages)}, model=model)


@pytest.mark.parametrize(
    ("later", "chosen"),
    [
        ([], "see"),
        ([CALL, result("a")], "see"),
        ([assistant("A cat."), user("Thanks")], None),
        ([CALL, user("Stop")], None),
    ],
)
def test_the_vision_model_answers_the_turn_that_has_the_image(later, chosen):
    request = chat(user("Hi"), assistant("Hello"), showing(noise(1)), *later)
    assert plugin(vision_model="see").choose_model(request, CARDS) == chosen
    assert plugin(vision_model="see", stay_on_vision_model=True).choose_model(request, CARDS) == "see"


@pytest.mark.parametrize(
    "history",
    [
        [user("Look"), CALL, showing(noise(1), role="tool")],
        [user("Look"), CALL, result("See below"), showing(noise(1))],
        [showing(noise(1)), user("Never mind")],
        [user("Look") | {"image_data": [{"id": 1, "data": "AAAA"}]}, assistant("No."), user("Why?")],
    ],
)
async def test_a_text_model_gets_a_note_for_an_image_that_was_not_just_attached(history):
    images, request = plugin(), chat(*history)
    assert images.choose_model(request, CARDS) is None
    await images.rewrite_request(request)
    assert "[An image was left out: this model can't take it.]" in str(request.messages)
    assert list(request.notes) == ["repaired"]


async def test_an_old_image_that_fails_is_a_note_and_is_not_tried_again():
    images = plugin(urls={"allow": ["127.0.0.1"]})
    with Gallery() as gallery:
        for _ in range(2):
            request = chat(showing(part(f"{gallery.url}/gone"), part("AAAA"), part(""), noise(1)), user("And?"))
            await images.rewrite_request(request)
            assert [one["type"] for one in request.messages[0]["content"]] == ["text", "text", "text", "image_url"]
        assert len(gallery.requests) == 1
        with pytest.raises(RequestError, match="404"):
            await images.rewrite_request(chat(showing(part(f"{gallery.url}/gone"))))


async def test_past_the_limit_the_oldest_images_go_many_at_a_time():
    images, kept = plugin(max_images=4), []
    for count in range(4, 9):
        await images.rewrite_request(request := chat(*(showing(noise(1)) for _ in range(count))))
        kept.append(next(attachments(request.messages)).place)
    assert kept == [f"messages[{index}].content[0]" for index in (0, 2, 2, 4, 4)]

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.pictures import part, showing
from benchmarks.support.talk import user
from warmslot.plugin import Request, RequestError
from warmslot_plugins.images.forms import gather, has_images
from warmslot_plugins.images.sources import MARKER

RED, BLUE = {"id": 12, "data": "red"}, {"id": 1, "data": "blue"}


def spelled(**body):
    """Each message, or the prompt, with its images in braces; and the notes."""
    request = Request(body=body, kind="chat" if "messages" in body else "completion")
    is_announced, places = has_images(request), gather(request, 8)
    assert is_announced == bool(places)
    assert not any({"image_data", "multimodal_data"} & holder.keys() for holder in (body, *request.messages))
    for place in places:
        place.fill(f"{{{place.source.data}}}")
    if request.kind == "chat":
        return [_spell(message["content"]) for message in request.messages], request.notes
    if isinstance(prompt := body["prompt"], dict):
        data = iter(prompt["multimodal_data"])
        prompt = re.sub(MARKER, lambda _: next(data), prompt["prompt_string"])
    return prompt, request.notes


def _spell(content):
    return content if isinstance(content, str) else "".join(p.get("text") or p["image_url"]["url"] for p in content)


@given(st.lists(st.sampled_from(["a ", "[img-12]", "[img-1]", "[img-]", "\n"]), max_size=8))
def test_images_go_where_their_tags_are(pieces):
    text = "".join(pieces)
    expected = text.replace("[img-12]", "{red}").replace("[img-1]", "{blue}")
    unnamed = [image["id"] for image in (BLUE, RED) if f"[img-{image['id']}]" not in text]
    if len(unnamed) == 2:
        expected, unnamed = "{blue}{red}" + text, []
    notes = {"images_left_out": unnamed} if unnamed else {}
    assert spelled(prompt=text, image_data=[BLUE, RED]) == (expected, notes)
    assert spelled(messages=[user(text)], image_data=[BLUE, RED]) == ([expected], notes)


def test_tags_work_over_several_turns_and_beside_parts():
    messages = [
        user("[img-1]?"),
        {"role": "assistant", "content": "b"},
        showing("x [img-12]", part("green"), "[img-1]"),
    ]
    assert spelled(messages=messages, image_data=[BLUE, RED]) == (["{blue}?", "b", "x {red}{green}{blue}"], {})


def test_untagged_images_stay_at_the_first_question():
    messages = [{"role": "system", "content": "s"}, user("a"), {"role": "assistant", "content": "b"}, user("c")]
    assert spelled(messages=messages, image_data=[RED])[0] == ["s", "{red}a", "b", "c"]


def test_a_message_may_bring_its_own_images_and_use_an_id_again():
    messages = [
        user("a") | {"image_data": [BLUE]},
        user("[img-1] b"),
        user("c [img-1]") | {"image_data": [RED | {"id": "1"}]},
    ]
    assert spelled(messages=messages) == (["{blue}a", "{blue} b", "c {red}"], {})


def test_parts_may_be_bare_strings_and_stand_in_tool_results():
    bare = {"type": "image_url", "image_url": "red"}
    assert spelled(messages=[showing(bare), showing("a", part("blue"), role="tool")])[0] == ["{red}", "a{blue}"]


def test_multimodal_data_follows_the_markers_in_the_prompt_or_beside_it():
    text, data = f"a{MARKER}b{MARKER}", ["red", "blue"]
    assert spelled(prompt={"prompt_string": text, "multimodal_data": data})[0] == "a{red}b{blue}"
    assert spelled(prompt=text, multimodal_data=data)[0] == "a{red}b{blue}"
    assert spelled(prompt="a", multimodal_data=data)[0] == "{red}{blue}a"
    assert spelled(messages=[user(text)], multimodal_data=data)[0] == ["a{red}b{blue}"]


def test_tags_are_ordinary_text_without_their_field():
    text = f"Explain [img-1] and {MARKER}."
    assert spelled(prompt=text) == (text, {})
    assert spelled(messages=[user(text)], image_data=None) == ([text], {})


@pytest.mark.parametrize(
    ("body", "param", "problem"),
    [
        ({"prompt": "[img-2]", "image_data": [RED]}, "prompt", "no image with the id 2"),
        ({"messages": [user("a"), user("[img-2]")], "image_data": []}, "messages[1].content", "the id 2"),
        ({"prompt": "a", "image_data": [RED, RED]}, "image_data[1].id", "repeats"),
        ({"prompt": "a", "image_data": [RED | {"id": True}]}, "image_data[0].id", "whole number"),
        ({"prompt": "a", "image_data": [{"id": 1}]}, "image_data[0].data", "must hold an image"),
        ({"prompt": "a", "image_data": ["red"]}, "image_data[0]", "must be an object"),
        ({"prompt": "a", "image_data": "red"}, "image_data", "must be an array"),
        ({"prompt": [1, 2], "image_data": [RED]}, "prompt", "token ids"),
        ({"prompt": "[img-12]" * 99, "image_data": [RED]}, "image_data[0].data", "limit of 8"),
        ({"prompt": "a", "multimodal_data": ["red"] * 9}, "multimodal_data", "limit is 8"),
        ({"prompt": MARKER * 2, "multimodal_data": ["red"]}, "prompt", "more <__media__> markers"),
        ({"prompt": MARKER, "multimodal_data": ["red", "blue"]}, "multimodal_data", "more entries"),
        ({"prompt": f"{MARKER}[img-12]", "image_data": [RED]}, "prompt", "no `multimodal_data`"),
        ({"messages": [showing("a", {"type": "image_url"})]}, "messages[0].content[1].image_url", "must hold"),
        (
            {"messages": [showing({"type": "input_audio", "input_audio": {"data": "file:a.wav"}})]},
            "messages[0].content[0].input_audio",
            "not a URL",
        ),
    ],
)
def test_a_mistake_names_its_part(body, param, problem):
    with pytest.raises(RequestError, match=problem) as refusal:
        spelled(**body)
    assert (refusal.value.status, refusal.value.param) == (400, param)

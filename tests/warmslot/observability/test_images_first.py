import pytest

from benchmarks.support.pictures import noise, part
from benchmarks.support.templates import user
from warmslot.plugin import ModelCard, Plugin
from warmslot.testing import Harness

IMAGE = part(noise(1))
WHAT, WHERE = ({"type": "text", "text": text} for text in ("What is it?", "Where was it taken?"))


def miss_after(*contents):
    harness = Harness(Plugin, models=[ModelCard(name="see", vision=True)])
    return [harness.chat([user(content)]).record.miss for content in contents][-1]


@pytest.mark.parametrize("earlier", [[WHERE, IMAGE], [IMAGE, WHAT], [IMAGE, WHERE]])
def test_a_question_in_front_of_a_known_image_is_blamed(earlier):
    miss = miss_after(earlier, [WHAT, IMAGE])
    assert (miss.cause, miss.detail) == ("message", "message 0 (user) changed in front of its image")
    assert miss.remedy == "put the image first, and the question after it"


def test_the_remedy_works():
    assert miss_after([IMAGE, WHERE], [IMAGE, WHAT]) is None

"""The example that retrieves passages from a folder."""

import os

import pytest

from benchmarks.support.templates import assistant, user
from tests.support.examples import example, holding_only, on_and_off
from warmslot.plugin import ModelCard
from warmslot.testing import Harness

MODELS = ["chat", ModelCard(name="embed", outputs=("embeddings",))]
HOLIDAY = "Everyone gets thirty holiday days a year"
PARKING = "Parking spaces are behind the café"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rules.md").write_text(f"{HOLIDAY}\n\nLunch is served at noon\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/cars.txt").write_bytes(f"Bicycles go inside\r\n\r\n{PARKING}".encode("utf-16"))
    return tmp_path


def harness_with(folder, is_on=True, **config):
    plugins = example("retrieval", is_on, folder=str(folder), passages=1)
    return Harness([], models=MODELS, config={"plugins": plugins, **config})


@on_and_off
@pytest.mark.parametrize(
    "config",
    [{"max_loaded_models": 1}, {"api_keys": [{"key": "secret-key", "name": "ann", "max_concurrent": 1}]}],
    ids=["one-model", "one-request"],
)
def test_a_question_gets_the_passage_that_matches(folder, is_on, config):
    harness = harness_with(folder, is_on, **config)
    question = [user([{"type": "text", "text": "Where are the parking spaces"}])]
    prompt = harness.chat(question, headers={"Authorization": "Bearer secret-key"}).prompt.text
    with holding_only(is_on):
        assert (f"[cars.txt] {PARKING}" in prompt, HOLIDAY in prompt) == (True, False)


def test_an_old_question_keeps_its_passages_and_a_new_one_sees_the_folder_as_it_is(folder):
    harness = harness_with(folder)
    first = harness.chat("How many holiday days")
    (folder / "rules.md").write_text("Now there are forty holiday days")
    os.utime(folder / "rules.md", (0, 0))
    second = harness.chat([user("How many holiday days"), assistant("OK"), user("Are there more holiday days now")])
    assert second.prompt.text.startswith(first.prompt.text)
    assert (second.prompt.text.count(HOLIDAY), second.prompt.text.count("forty")) == (1, 1)
    embedded = [text for body in harness.sent for text in body.get("input", ())]
    assert len(embedded) == len(set(embedded))


def test_an_empty_folder_adds_nothing(tmp_path):
    assert harness_with(tmp_path).chat("Hello").request.messages == [user("Hello")]

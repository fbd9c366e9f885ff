import json
import subprocess
import sys

import pytest

from benchmarks.support import models
from benchmarks.support.pictures import file_of, noise
from benchmarks.support.serving import Warmslot, free_port
from benchmarks.support.talk import QUICK
from warmslot.cli.image_batch.results import open_results
from warmslot.errors import SetupError

KEY = "a-key-for-the-describe-tests"


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    text = QUICK | {"model": models.one_layer_model()}
    listed = {"chat": text, "see": text | {"slots": 3, "mmproj": models.tiling_projector()}}
    with Warmslot(tmp_path_factory.mktemp("describe"), models=listed, api_keys=[KEY], key=KEY) as warmslot:
        yield warmslot


@pytest.fixture
def album(tmp_path):
    (folder := tmp_path / "album" / "inner").mkdir(parents=True)
    for number, kind in enumerate(["png", "jpeg", "webp", "tiff", "bmp", "gif"]):
        ((folder if number % 2 else folder.parent) / f"é {number}.{kind}").write_bytes(file_of(noise(number), kind))
    (folder / "notes.txt").write_text("Not a picture.")
    return folder.parent


def describe(*arguments):
    command = [sys.executable, "-m", "warmslot", "describe", "--max-tokens", "2", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_it_uses_every_slot_passes_a_bad_file_and_resumes(warmslot, album, tmp_path):
    (bad := album / "bad.png").write_bytes(b"junk")
    output = tmp_path / "results.jsonl"
    options = (album, "--url", warmslot.url, "--api-key", KEY, "--model", "see", "--output", output, "--prompt")

    first = describe(*options, "What is it?")
    assert (first.returncode, first.stdout) == (1, "")
    assert "7/7" in first.stderr
    assert "6 described, 0 done before, 1 failed" in first.stderr
    results = {line["file"]: line for line in lines(output.read_text())}
    assert results.pop(str(bad))["error"]["message"].startswith("The file is damaged")
    assert [(line["model"], line["prompt_tokens"] > 100) for line in results.values()] == [("see", True)] * 6
    warmslot.settle("see")
    assert all(slot["tokens"] for slot in warmslot.status("see")["servers"][0]["slots"])

    # Since then the bad file was mended and another changed, and a run was killed as it wrote.
    bad.write_bytes(file_of(noise("mended")))
    (album / "é 0.png").write_bytes(file_of(noise("changed")))
    output.write_text(output.read_text() + '{"version": 1, "fi')
    second = describe(*options, "What is it?")
    assert (second.returncode, "2 described, 5 done before, 0 failed" in second.stderr) == (0, True)
    assert len(lines(output.read_text())) == 9


def test_it_starts_the_model_of_a_configuration_that_can_see(warmslot, album):
    run = describe(album / "é 0.png", album / "gone.png", album / "é 0.png", "--config", warmslot.config_path)
    results = sorted(lines(run.stdout), key=lambda line: line["file"])
    assert [line.get("model") or line["error"]["code"] for line in results] == ["unreadable", "see"], run.stderr


def test_what_would_fail_every_file_stops_the_run(warmslot, album):
    for options, words in [
        (("--url", warmslot.url, "--api-key", KEY), "`chat` can't see images"),
        (("--url", warmslot.url), "key"),
        (("--url", f"http://127.0.0.1:{free_port()}"), "No Warmslot answers"),
    ]:
        run = describe(album, *options)
        assert (run.returncode, run.stdout, "Traceback" in run.stderr) == (1, "", False)
        assert words in run.stderr


def test_only_our_own_answers_to_the_same_prompt_count_as_done(tmp_path):
    with open_results(output := tmp_path / "results.jsonl", "One?") as results:
        results.add(tmp_path, "digest", {"text": "Yes."})
    for prompt in ("One?", "Two?"):
        with open_results(output, prompt) as results:
            assert results.has(tmp_path, "digest") == (prompt == "One?")
    output.write_text("Chapter one")
    with pytest.raises(SetupError, match="is not a result"), open_results(output, "One?"):
        pass
    assert output.read_text() == "Chapter one"

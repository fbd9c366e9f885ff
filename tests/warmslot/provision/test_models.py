"""Fetching models through the public functions, with the real Hub client against a fake Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny_llama
from warmslot.config.reference import HubReference
from warmslot.errors import SetupError
from warmslot.provision import ModelFiles, fetch_default_model, fetch_model
from warmslot.provision.gguf_files import Role
from warmslot.provision.models import DEFAULT, FALLBACK
from warmslot.provision.store import Receipt

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


def ggufs(*names):
    return {name: b"GGUF" + name.encode() for name in names}


@pytest.fixture
def local(tmp_path):
    def write(name, content=b"GGUF"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def test_local_files_are_used_where_they_are(local):
    model, projector = local("my $model;.gguf"), local("eyes.gguf")
    assert fetch_model(str(model)) == ModelFiles(model, None)
    assert fetch_model(str(model), str(projector)) == ModelFiles(model, projector)


def test_any_part_of_a_local_split_file_names_the_whole(local):
    second = local("m-00002-of-00002.gguf")
    with pytest.raises(SetupError, match=r"m-00001-of-00002\.gguf does not exist"):
        fetch_model(str(second))
    first = local("m-00001-of-00002.gguf")
    assert fetch_model(str(second)).model == first


def test_local_mistakes_are_named(local, tmp_path):
    for name, problem in {
        tmp_path / "absent.gguf": "absent.gguf does not exist",
        tmp_path: "is not a file",
        local("page.gguf", b"<html>"): "page.gguf is not a GGUF file",
        local("empty.gguf", b""): "empty.gguf is not a GGUF file",
        "hf:nonsense": "hf:ORG/REPO",
    }.items():
        with pytest.raises(SetupError, match=problem):
            fetch_model(str(name))


def test_a_split_file_comes_whole_with_its_projector_and_then_needs_no_network(hub):
    hub.repos["org/m"] = ggufs(*PARTS, "m-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf")
    files = fetch_model("hf:org/m:q8_0")

    assert hub.downloads == [*PARTS, "mmproj-F16.gguf"]
    assert [file.read_bytes() for file in sorted(files.model.parent.iterdir())] == [*ggufs(*PARTS).values()]
    assert (files.model.name, files.mmproj.name) == ("m-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf")
    hub.requests.clear()
    assert fetch_model("hf:org/m:Q8_0") == files
    assert not hub.requests


def test_a_named_projector_replaces_the_repositorys(hub):
    hub.repos["org/m"] = ggufs("m.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf")
    assert fetch_model("hf:org/m", "hf:org/m:F32").mmproj.name == "mmproj-F32.gguf"
    assert "mmproj-F16.gguf" not in hub.downloads


def test_a_named_projector_must_exist(hub):
    hub.repos["org/m"] = ggufs("m.gguf")
    with pytest.raises(SetupError, match="hf:org/m has no projector"):
        fetch_model("hf:org/m", "hf:org/m")


def test_a_file_removed_from_the_cache_is_fetched_again(hub):
    hub.repos["org/m"] = ggufs("m.gguf")
    fetch_model("hf:org/m").model.resolve().unlink()
    assert fetch_model("hf:org/m").model.read_bytes() == b"GGUFm.gguf"


def test_a_file_cut_short_in_the_cache_is_fetched_again(hub):
    hub.repos["org/m"] = ggufs("m.gguf")
    fetch_model("hf:org/m").model.write_bytes(b"GGUF")
    assert fetch_model("hf:org/m").model.read_bytes() == b"GGUFm.gguf"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (ggufs(PARTS[0]), "incomplete: it has no Q8_0/m-Q8_0-00002"),
        ({"m.gguf": b"<html>"}, "not a GGUF file"),
        (ggufs("../m.gguf"), "outside its folder"),
        (
            {"config.json": b'{"architectures": ["BertModel"]}', "model.safetensors": b"large"},
            "architecture is BertModel.*Name a GGUF repository",
        ),
    ],
)
def test_an_unusable_repository_is_explained(hub, home, files, message):
    hub.repos["org/m"] = files
    with pytest.raises(SetupError, match=message):
        fetch_model("hf:org/m")
    assert "model.safetensors" not in hub.downloads
    assert not list(home.rglob("*.json"))


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((404, "RepoNotFound"), "no repository org/m"),
        ((403, "GatedRepo"), "gated.*HF_TOKEN"),
        ((403, ""), "HTTP 403"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, refusal, message):
    hub.refusals["org/m"] = refusal
    with pytest.raises(SetupError, match=message):
        fetch_model("hf:org/m")


def test_a_hub_that_is_down_is_explained(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match=r"Could not download org/m: .*refused"):
        fetch_model("hf:org/m")


def test_a_repository_is_converted_once_and_the_caller_imports_nothing_large(hub):
    hub.repos["org/tiny"] = tiny_llama.repository()
    script = (
        "import sys, warmslot.provision as provision\n"
        "print(provision.fetch_model('hf:org/tiny').model, *sys.modules, sep='\\n')"
    )
    model, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert not {"huggingface_hub", "rattler", "numpy", "gguf", "transformers"} & set(modules)

    first = Path(model).stat()
    files = fetch_model("hf:org/tiny:Q8_0")
    assert files == ModelFiles(Path(model), None)
    assert files.model.stat().st_ino == first.st_ino


def test_the_default_gives_way_to_the_fallback_and_is_tried_again_a_day_later(hub, home, caplog):
    hub.repos[HubReference.parse(FALLBACK).repo] = ggufs("small.gguf")
    name, files = fetch_default_model()
    assert (name, files.model.name) == ("smollm2-360m-instruct", "small.gguf")
    assert "Qwen3-1.7B-GGUF" in caplog.text
    assert f"Falling back to {FALLBACK}" in caplog.text

    hub.repos[HubReference.parse(DEFAULT).repo] = ggufs("Qwen3-1.7B-Q8_0.gguf")
    hub.requests.clear()
    assert fetch_default_model() == (name, files)
    assert not hub.requests

    os.utime(next(home.rglob("default-unavailable")), (0, 0))
    name, files = fetch_default_model()
    assert (name, files.model.name) == ("qwen3-1.7b", "Qwen3-1.7B-Q8_0.gguf")


def test_a_passing_failure_never_changes_the_default_model(hub):
    default = HubReference.parse(DEFAULT).repo
    hub.repos[default] = ggufs("Qwen3-1.7B-Q8_0.gguf")
    hub.repos[HubReference.parse(FALLBACK).repo] = ggufs("small.gguf")
    hub.refusals[default] = (429, "")
    with pytest.raises(SetupError, match=r"(?s)rate limit.*Run this again"):
        fetch_default_model()
    hub.refusals.clear()
    hub.answers = [(429, {"Retry-After": "0"}), None, (503, {"Retry-After": "0"})]
    assert fetch_default_model()[0] == "qwen3-1.7b"
    assert hub.downloads == ["Qwen3-1.7B-Q8_0.gguf"]


def test_a_gate_that_only_the_files_have_is_explained(hub):
    hub.repos["org/m"] = ggufs("m.gguf")
    hub.lists_digests = True
    hub.answers = [None, (401, {"X-Error-Code": "GatedRepo"})]
    with pytest.raises(SetupError, match=r"gated.*HF_TOKEN"):
        fetch_model("hf:org/m")


def test_a_home_that_cannot_be_written_is_explained(hub, home):
    home.write_text("a file in the way")
    with pytest.raises(SetupError, match="warmslot home"):
        fetch_model("hf:org/m")


@pytest.mark.parametrize(
    ("recorded", "beside", "expected"),
    [("eagle3-m-Q8_0.gguf", ["m-MXFP4.gguf"], "m-MXFP4.gguf"), ("m-mtp-Q8_0.gguf", [], "m-mtp-Q8_0.gguf")],
)
def test_an_earlier_receipt_that_may_be_for_a_draft_head_is_checked_once(hub, recorded, beside, expected):
    hub.repos["org/m"] = ggufs(recorded, *beside)
    file = fetch_model(f"hf:org/m:{recorded}").model
    assert file.name == recorded
    Receipt(HubReference("org/m"), Role.MODEL).path.write_text(json.dumps({str(file): file.stat().st_size}))
    assert fetch_model("hf:org/m").model.name == expected
    assert hub.downloads == [recorded, *beside]
    hub.requests.clear()
    assert fetch_model("hf:org/m").model.name == expected
    assert not hub.requests


def test_a_repository_of_draft_heads_is_refused_as_such(hub):
    hub.repos["org/m"] = ggufs("dflash-m-Q8_0.gguf")
    with pytest.raises(SetupError, match=r"only draft heads.*hf:org/m:dflash-m-Q8_0\.gguf"):
        fetch_model("hf:org/m")

from pathlib import Path

import pytest

from tests.support.gguf_stubs import stub, write_tree
from tests.support.in_process import eventually
from warmslot.config_loader import ConfigSource
from warmslot.provision.weights import Weights


def served(root, text=""):
    (root / "w.yaml").write_text(f"models_dir: .\n{text}")
    return ConfigSource(root / "w.yaml").load()


def files_of(setup, root):
    return {
        name: tuple(str(Path(file).relative_to(root)) for file in (model.model, model.mmproj) if file)
        for name, model in setup.config.models.items()
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"a": ("a.gguf",), "b-Q4_0": ("b-Q4_0.gguf", "mmproj-b-f16.gguf"), "C": ("C.GGUF",)},
        {
            "g-Q4_0": ("google/g-GGUF/g-Q4_0.gguf", "google/g-GGUF/mmproj-model-f16.gguf"),
            "g-Q8_0": ("google/g-GGUF/g-Q8_0.gguf", "google/g-GGUF/mmproj-model-f16.gguf"),
        },
        {"model": ("model.gguf",), "a/model": ("a/model.gguf",), "b/model": ("b/model.gguf",)},
    ],
    ids=["flat", "LM Studio", "one name thrice"],
)
def test_layouts(tmp_path, expected):
    write_tree(tmp_path, [file for files in expected.values() for file in files])
    setup = served(tmp_path)
    assert (files_of(setup, tmp_path), setup.notes) == (expected, [])


def test_the_hubs_cache(tmp_path):
    repository = write_tree(tmp_path / "models--org--big-GGUF", {"refs/main": b"new", "blobs/1": stub()})
    parts = [f"new/Q4_K_M/big-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
    for name in [*parts, "new/mmproj-F32.gguf", "new/mmproj-F16.gguf", "old/mmproj-F16.gguf", "old/big-Q8_0.gguf"]:
        (link := repository / "snapshots" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(repository / "blobs/1")
    setup = served(tmp_path)
    assert files_of(setup, repository / "snapshots") == {
        "big-Q4_K_M": (parts[0], "new/mmproj-F16.gguf"),
        "big-Q8_0": ("old/big-Q8_0.gguf", "new/mmproj-F16.gguf"),
    }
    assert setup.unlisted["org/big-GGUF:Q8_0"] == "big-Q8_0"


def test_each_piece_of_junk_is_skipped_with_a_note(tmp_path):
    junk = {
        "empty.gguf": b"",
        "page.gguf": b"<html>",
        "header.gguf": stub()[:40],
        "cut.gguf": stub()[:-100],
        "coming.gguf.part": stub(),
        "mtp-head.gguf": stub(),
        "lone/mmproj.gguf": stub("clip"),
    }
    write_tree(tmp_path, junk | {"good.gguf": stub(), "half-00001-of-00002.gguf": stub(), "README.md": b""})
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    setup = served(tmp_path)
    assert list(setup.config.models) == ["good"]
    names = [*junk, "half-00002-of-00002.gguf", "gone.gguf"]
    assert sorted(note.split()[1] for note in setup.notes) == sorted(str(tmp_path / name) for name in names)


def test_defaults_and_entries_of_the_same_name(tmp_path):
    write_tree(tmp_path, {"a.gguf": stub(), "b.gguf": stub(), "c.gguf": stub(), "e.gguf": stub("bert", pooling_type=1)})
    text = "folder_defaults: {slots: 2, args: -t 1}\nmodels: {b: {slots: 3}, own: {model: c.gguf}}"
    config = served(tmp_path, text).config
    assert {name: (model.slots, " ".join(model.args)) for name, model in config.models.items()} == {
        "b": (3, "-t 1"),
        "own": (None, ""),
        "a": (2, "-t 1"),
        "e": (2, "-t 1"),
    }
    assert "--embeddings" in Weights.fetch(config.models["e"].model, None).encoder.flags([], None)
    assert config.memory_budget


def test_the_command_line_names_a_folder(tmp_path):
    assert list(ConfigSource(model=str(write_tree(tmp_path, ["x/a.gguf"]))).load().config.models) == ["a"]


def started(root):
    """What each name reaches after a start, and the default."""
    setup = served(root, "state_dir: .state")
    setup.names.save()
    files = {name: file for name, (file,) in files_of(setup, root).items()}
    return files | {name: files[listed] for name, listed in setup.unlisted.items()}, files[setup.config.default_model]


def test_a_name_and_the_default_keep_their_file(tmp_path):
    write_tree(tmp_path, ["m/qwen.gguf", "zeta.gguf"])
    before, default = started(tmp_path)
    assert (before["qwen"], before["qwen.gguf"], default) == ("m/qwen.gguf",) * 3
    for file in ("qwen.gguf", "a/qwen.gguf", "aardvark.gguf"):
        write_tree(tmp_path, [file])
        after, new_default = started(tmp_path)
        assert (before.items() <= after.items(), new_default, file in after.values()) == (True, default, True)
        before = after


def test_a_name_waits_for_its_file_and_follows_it_when_it_moves(tmp_path):
    write_tree(tmp_path, ["m/qwen.gguf"])
    started(tmp_path)
    write_tree(tmp_path, ["a/qwen.gguf"])
    started(tmp_path)
    (tmp_path / "m").rename(tmp_path / ".away")
    assert "qwen" not in started(tmp_path)[0]
    (tmp_path / ".away").rename(tmp_path / "z")
    names, default = started(tmp_path)
    assert (names["qwen"], default, names["a/qwen"]) == ("z/qwen.gguf", "z/qwen.gguf", "a/qwen.gguf")


async def test_a_running_server_keeps_the_names_and_so_does_its_next_start(whole_service, tmp_path):
    folder = write_tree(tmp_path / "folder", ["m/qwen.gguf"])
    proxy = await whole_service.start(models={}, models_dir=folder)
    write_tree(folder, ["qwen.gguf", "aardvark.gguf"])
    await eventually(lambda: len(proxy.engine.deployments) == 3)
    kept = str(folder / "m/qwen.gguf")
    assert [proxy.engine.find(name).config.model for name in ("qwen", None)] == [kept, kept]
    config = ConfigSource(tmp_path / "warmslot.yaml").load().config
    assert (config.models["qwen"].model, config.default_model) == (kept, "qwen")

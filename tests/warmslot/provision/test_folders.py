from pathlib import Path

import pytest

from tests.support.gguf_stubs import stub, write_tree
from warmslot.config_loader import ConfigSource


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
        "e": (2, "--embeddings -t 1"),
    }
    assert config.memory_budget


def test_the_command_line_names_a_folder(tmp_path):
    assert list(ConfigSource(model=str(write_tree(tmp_path, ["x/a.gguf"]))).load().config.models) == ["a"]

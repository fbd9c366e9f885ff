import pytest
from typer.testing import CliRunner

from tests.support.fake_hub import COMMIT
from tests.support.gguf_stubs import stub, write_tree
from warmslot.cli import app


def models(*args):
    result = CliRunner().invoke(app, ["models", *args])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_remove_deletes_what_we_fetched_and_nothing_else(hub, tmp_path):
    hub.repos["org/a"] = {"a-Q4_0.gguf": stub(), "a-Q8_0.gguf": stub("other"), "mmproj-F16.gguf": stub("clip")}
    cache = tmp_path / "hf/hub/models--org--a"
    theirs = write_tree(cache / "snapshots" / COMMIT, {"a-Q8_0.gguf": stub("other")}) / "a-Q8_0.gguf"

    def kept():
        return sorted(file.name for file in theirs.parent.iterdir()), len(list(cache.glob("blobs/*")))

    models("pull", "org/a:Q4_0")
    models("pull", "hf:org/a:q8_0")
    assert [line.split("  ")[0] for line in models("list").splitlines()] == [
        "hf:org/a:Q4_0",
        "hf:org/a:Q8_0",
        "hf:org/a (projector)",
    ]
    models("remove", "org/a:Q4_0")
    assert kept() == (["a-Q8_0.gguf", "mmproj-F16.gguf"], 1)
    assert f"{theirs} stays" in models("remove", "org/a")
    assert kept() == (["a-Q8_0.gguf"], 0)
    assert "no models" in models("list")
    for name in ("org/a", str(theirs), "../../x"):
        assert CliRunner().invoke(app, ["models", "remove", name]).exit_code == 1


def test_what_llama_cpp_fetched_is_served_when_the_hub_is_away(hub, tmp_path):
    hub.refusals["org/a"] = (404, "RepoNotFound")
    write_tree(tmp_path / "hf/hub/models--org--a", {"refs/main": COMMIT.encode(), f"snapshots/{COMMIT}/a.gguf": stub()})
    assert f"{COMMIT}/a.gguf" in models("pull", "org/a")


@pytest.mark.parametrize("lists_digests", [True, False], ids=["listed", "in the ETag"])
def test_a_download_with_a_flipped_bit_is_never_kept(hub, tmp_path, lists_digests):
    hub.repos["org/a"] = {"a.gguf": stub()}
    hub.lists_digests, hub.flips = lists_digests, 3
    refused = CliRunner().invoke(app, ["models", "pull", "org/a"])
    assert (refused.exit_code, "SHA-256" in refused.output) == (1, True)
    assert not [
        path for path in (tmp_path / "hf/hub/models--org--a").rglob("*") if path.parent.name in ("blobs", COMMIT)
    ]

    models("pull", "org/a")
    assert (hub.flips, next(tmp_path.glob("hf/**/a.gguf")).read_bytes()) == (0, stub())

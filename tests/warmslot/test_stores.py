"""What holds for everything on disk."""

import sys

import pytest
from typer.testing import CliRunner

from benchmarks.support import fake_server, models
from tests.support import file_faults, first_release, second_release
from tests.support.searching import files_that_hold
from warmslot.checksums import of_file, verified, with_checksum
from warmslot.cli import app
from warmslot.config.reference import HubReference
from warmslot.llamacpp import capabilities
from warmslot.plugin import Plugin
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.database_file import FILE_NAME
from warmslot.provision.gguf_files import Role
from warmslot.provision.installs import Selection
from warmslot.provision.store import Receipt


def test_no_flipped_bit_changes_a_small_files_value():
    data = with_checksum({"rewinds": True, "token_bytes": 152.5, "build": "b1"})
    assert verified(data)["token_bytes"] == 152.5
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError):  # noqa: PT011
            verified(damaged)


@pytest.mark.skipif(sys.platform != "linux", reason="It preloads a library.")
def test_a_file_operation_may_fail_and_the_process_may_die_at_one():
    """`python -m tests.long.stores` tries every one."""
    cases = file_faults.run(step=13)
    assert all(cases.values())
    assert cases["Writes"] > 10  # Nearly all are SQLite's own.


async def test_the_first_releases_state_folder_opens_whole(in_process, tmp_path, monkeypatch):
    binary = fake_server.program(tmp_path)
    monkeypatch.setattr(fake_server, "program", lambda _: binary)
    first_release.copy_state(tmp_path / "state", models.one_layer_model(), binary)
    warmslot = await in_process.start()
    database = warmslot.engine.resources.database
    for *owner, key, version, value in (rows := first_release.rows_of(first_release.STATE)):
        assert database.read(tuple(owner), [key]) == [(key, version, value)]
    assert len(rows) == 5
    assert PluginStorage(database, "chat", "notes", Plugin).get("", "dose") == {"text": "15 mg, früh"}

    body = {"input": "And so?", "previous_response_id": first_release.LAST_RESPONSE, "max_output_tokens": 2}
    status, answer = await warmslot.post("/v1/responses", body)
    assert status == 200
    assert answer["usage"]["input_tokens_details"]["cached_tokens"] >= 182
    assert (await warmslot.record(1)).restored
    assert not list((tmp_path / "state").glob("plugins.v1*"))


async def test_the_second_releases_state_folder_opens_whole(in_process, tmp_path):
    model, binary = second_release.copy_home(tmp_path)
    ann = {"x-api-key": "ann-secret"}
    keys = [{"key": "ann-secret", "name": "ann"}]
    warmslot = await in_process.start({"model": model}, llama_server=binary, api_keys=keys)
    database = warmslot.engine.resources.database
    rows = first_release.rows_of(second_release.STATE)
    assert {row[1] for row in rows} == {"canonicalize", ":responses", "notes"}
    for *owner, key, version, value in rows:
        assert database.read(tuple(owner), [key]) == [(key, version, value)]
    _, usage = await warmslot.get("/v1/usage", ann)
    assert [tuple(row.values()) for row in usage["data"]] == [("2027-01-01", "ann", "chat", 2, 188, 203, 8)]

    body = {"input": "And so?", "previous_response_id": second_release.LAST_RESPONSE, "max_output_tokens": 2}
    status, answer = await warmslot.post("/v1/responses", body, ann)
    assert status == 200
    assert answer["usage"]["input_tokens_details"]["cached_tokens"] >= 206
    assert (await warmslot.record(1)).restored
    # Its self-test's results are passed over, and the test has run again.
    assert {folder.name for folder in tmp_path.glob("state/probes/*")} == {"v2", f"v{capabilities.FORMAT}"}


def test_the_second_releases_records_of_files_models_and_servers_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMSLOT_HOME", str(second_release.HOME))
    digests = {verified(path.read_bytes())["digest"] for path in second_release.STATE.glob("digests/v1/*")}
    assert digests == set(map(of_file, second_release.write_programs(tmp_path)))
    assert [file.name for file in Receipt(HubReference("org/chat"), Role.MODEL).files] == ["chat.gguf"]
    assert Selection.read() == Selection("b11669-cpu", explicit=True)


def clear(folder):
    (folder / "w.yaml").write_text(f"{{state_dir: state, models: {{chat: {{model: '{models.one_layer_model()}'}}}}}}")
    return CliRunner().invoke(app, ["cache", "clear", "--config", str(folder / "w.yaml")])


def test_clearing_leaves_no_text_even_in_a_damaged_database(tmp_path):
    (state := tmp_path / "state").mkdir()
    database = Database(state, 2**20)
    database.write(("m", "p", ""), "k", 1, b"a private word " * 1000)
    database.close()
    with (state / FILE_NAME).open("r+b") as file:
        file.write(b"junk" * 25)
    assert "Removed" in clear(tmp_path).output
    assert not files_that_hold("private", state)


def test_clearing_says_so_when_it_fails(tmp_path):
    (tmp_path / "state" / FILE_NAME).mkdir(parents=True)
    result = clear(tmp_path)
    assert (result.exit_code, "was not cleared" in result.output, "Removed" in result.output) == (1, True, False)

"""The totals, their store, their report, and the routes and command that show them."""

import asyncio
import csv
import io
import logging
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support import second_release
from tests.support.searching import files_that_hold
from warmslot.cli import app
from warmslot.errors import RequestError
from warmslot.plugin import Caller, Record
from warmslot.usage.report import as_csv, report
from warmslot.usage.store import DAMAGED_NAME, FILE_NAME, UsageStore, kept_usage
from warmslot.usage.totals import DAY_SECONDS, MAX_DAYS, Usage, quota_refusal

NOON = 20_000.5 * DAY_SECONDS
TODAY, TOMORROW = "2024-10-04", "2024-10-05"


def record(name="ann", model="chat", **fields):
    counts = {"prompt_tokens": 100, "cached_tokens": 70, "generated_tokens": 5} | fields
    return Record(id="", model=model, scope="", caller=name, started=0, **counts)


def filled(usage):
    for name, model, days in [("ann", "chat", 0), ("ann", "chat", 0), ("ann", "embed", 0), ("bob", "chat", 1)]:
        usage.add(record(name, model), NOON + days * DAY_SECONDS)
    return usage


def rows(usage, **query):
    return [tuple(row.values()) for row in report(usage, query)["data"]]


def test_a_report_is_filtered_and_summed():
    usage = filled(Usage())
    assert rows(usage, to=TODAY, model="chat") == [(TODAY, "ann", "chat", 2, 140, 60, 10)]
    assert rows(usage, by="name") == [("ann", 3, 210, 90, 15), ("bob", 1, 70, 30, 5)]
    assert rows(usage, **{"from": TOMORROW}, by="model, day") == [("chat", TOMORROW, 1, 70, 30, 5)]


@pytest.mark.parametrize(("query", "named"), [({"by": "names"}, "`name`"), ({"from": "4/10/2024"}, "2026-01-31")])
def test_a_bad_filter_is_explained(query, named):
    with pytest.raises(RequestError, match=named):
        report(Usage(), query)


def test_a_failure_counts_only_if_it_was_worked_on():
    usage = Usage()
    usage.add(record(status=429, prompt_tokens=0, cached_tokens=0, generated_tokens=0), NOON)
    usage.add(record(status=499), NOON)
    assert rows(usage, by="name") == [("ann", 1, 70, 30, 5)]


def test_a_quota_covers_all_models_and_ends_at_midnight():
    usage, ann = filled(Usage()), Caller(name="ann", tokens_per_day=105)
    assert not quota_refusal(usage, Caller(name="ann", tokens_per_day=106), NOON)
    wait = quota_refusal(usage, ann, NOON).retry_after
    assert quota_refusal(usage, ann, NOON + wait - 1)
    assert not quota_refusal(usage, ann, NOON + wait)


def test_the_oldest_day_leaves_memory():
    usage = Usage()
    for day in range(MAX_DAYS + 1):
        usage.add(record(), NOON + day * DAY_SECONDS)
    assert (len(usage.days), min(usage.days)) == (MAX_DAYS, TOMORROW)


@given(st.text(" =+-@;,\"\t\r\n'aé\uff1d", max_size=8), st.sampled_from(",;"))
def test_no_cell_of_the_csv_is_a_formula(name, delimiter):
    usage = Usage()
    usage.add(record(name), NOON)
    text = as_csv(report(usage, {}))
    cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@\uff1d"))]
    (row,) = csv.DictReader(io.StringIO(text.encode().decode("utf-8-sig"), newline=""))
    assert (row["day"], row["name"].replace("'", "")) == (TODAY, name.replace("'", ""))


DAMAGE = {
    "cut short": lambda data: data[:50],
    "not a database": lambda data: bytes(range(256)) * 32,
    "a lost page": lambda data: data[:4096] + b"\xff" * 4096,
}


async def saved(state):
    async with kept_usage(state, usage := Usage(), Usage()):
        return rows(filled(usage))


def damage_file(state, damage):
    (state / FILE_NAME).write_bytes(damage((state / FILE_NAME).read_bytes()))


async def test_a_changed_row_is_dropped_and_reported_and_the_file_is_set_aside(tmp_path, caplog):
    expected = await saved(tmp_path)
    damage_file(tmp_path, lambda data: data.replace(b"bob", b"eve"))
    async with kept_usage(tmp_path, usage := Usage(), Usage()):
        assert rows(usage) == expected[:2]
    assert "is damaged" in caplog.text
    assert files_that_hold("eve", tmp_path) == [DAMAGED_NAME]
    assert rows(UsageStore(tmp_path).read()) == expected[:2]


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_while_warmslot_runs_is_mended_from_memory(tmp_path, damage):
    await saved(tmp_path)
    async with kept_usage(tmp_path, usage := Usage(), Usage()):
        await asyncio.to_thread(damage_file, tmp_path, DAMAGE[damage])
        usage.add(record(), NOON)
    assert rows(UsageStore(tmp_path).read()) == rows(usage)
    assert len(rows(usage)) == 3


async def test_a_forgotten_name_is_in_no_file_not_even_a_damaged_one(tmp_path):
    await saved(tmp_path)
    damage_file(tmp_path, lambda data: data.replace(b"embed", b"embee"))
    async with kept_usage(tmp_path, Usage(), Usage()):
        pass
    assert files_that_hold("ann", tmp_path) == [DAMAGED_NAME, FILE_NAME]
    async with kept_usage(tmp_path, usage := Usage(), Usage()):
        usage.forget("ann")
    assert files_that_hold("ann", tmp_path) == []
    assert rows(UsageStore(tmp_path).read()) == rows(usage)
    assert [row[1] for row in rows(usage)] == ["(forgotten)", "bob"]


@pytest.mark.parametrize("copy", "ab")
async def test_format_1_is_converted_from_whichever_copy_is_intact(tmp_path, copy):
    shutil.copytree(second_release.STATE / "usage", tmp_path / "usage")
    damaged = tmp_path / f"usage/v1/2027-01-01.{copy}"
    damaged.write_text(damaged.read_text().replace(":2,", ":9,"))
    expected = [("2027-01-01", "ann", "chat", 2, 188, 203, 8)]
    assert rows(UsageStore(tmp_path).read()) == expected
    await UsageStore(tmp_path).save(Usage())
    assert [path.name for path in tmp_path.iterdir()] == [FILE_NAME]
    assert rows(UsageStore(tmp_path).read()) == expected


async def test_what_a_failing_disk_refused_is_saved_later(tmp_path, caplog):
    store, usage = UsageStore(tmp_path), filled(Usage())
    (tmp_path / FILE_NAME).mkdir()
    await store.save(usage)
    assert "Can't save usage" in caplog.text
    (tmp_path / FILE_NAME).rmdir()
    await store.save(usage)
    assert rows(store.read()) == rows(usage)


async def test_usage_is_shown_by_name_to_those_who_may_see_it(serve, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    ann, boss = ({"x-api-key": f"{name}-secret"} for name in ("ann", "boss"))
    keys = [{"key": "ann-secret", "name": "=ann", "tokens_per_day": 999}, {"key": "boss-secret", "admin": True}]
    proxy = await serve(api_keys=keys)
    answers = [(await proxy.chat("word " * 40, headers=key))[1]["timings"] for key in (ann, ann, boss)]
    reused, evaluated = (sum(one[name] for one in answers[:2]) for name in ("cache_n", "prompt_n"))

    _, own = await proxy.get("/v1/usage?by=name", ann)
    assert [tuple(row.values()) for row in own["data"]] == [("=ann", 2, reused, evaluated, 4)]
    assert (own["tokens_today"], own["tokens_per_day"]) == (evaluated + 4, 999)
    paths = ("/admin/usage", "/v1/usage?name=boss", "/v1/usage?form=2024-01-01", "/v1/usage?format=xls")
    assert [(await proxy.get(path, ann))[0] for path in paths] == [403, 400, 400, 400]
    async with proxy.client.get("/admin/usage?by=name&format=csv", headers=boss) as response:
        served = await response.text()
    assert f"'=ann,2,{reused},{evaluated},4\r\nunnamed-" in served

    async def command(*args):
        config = proxy.folder / "command.yaml"
        config.write_text((proxy.folder / "warmslot.yaml").read_text().replace("127.0.0.1:0", proxy.url[7:]))
        return await asyncio.to_thread(CliRunner().invoke, app, ["usage", "--config", str(config), *args])

    monkeypatch.setattr("warmslot.observability.logs.configure", lambda _: None)
    assert "=ann" in (await command()).stdout
    await proxy.stop()
    assert (await command("--csv", "--by", "name")).stdout_bytes == served.encode()
    assert "| by =ann |" in caplog.text
    assert "secret" not in caplog.text + served
    assert files_that_hold("secret", proxy.folder / "state") == []

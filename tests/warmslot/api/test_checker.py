"""Validating replies in a child process."""

import asyncio
import socket

import orjson
import pytest

from warmslot.plugin import Schema
from warmslot.validation import checker


async def violations(schema, text):
    return await checker.violations(Schema(orjson.dumps(schema), "p"), text)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "place"),
    [
        ({}, "1", "NaN", "p"),
        ({"multipleOf": 0.01}, "19.99", "19.995", "p.multipleOf"),
        ({"uniqueItems": True}, '[1, true, [1], {"a": 1}]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]', "p.uniqueItems"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1", "p.minimum"),
        ({"items": [{"const": 1}]}, "[1, 2]", "[2]", "p.items[0].const"),
        ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"', "p.format"),
        ({"additionalProperties": {"const": 1}}, '{"\\ud800": 1}', '{"\\ud800": 2}', "p.additionalProperties.const"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "pattern": r"^\p{Lu}"},
            '["É"]',
            '["é"]',
            "p.items.pattern",
        ),
    ],
)
async def test_a_violation_names_the_broken_rule(schema, good, bad, place):
    assert await violations(schema, good) == []
    assert [violation.place for violation in await violations(schema, bad)] == [place]


async def test_a_long_list_of_distinct_objects_is_checked_in_time():
    assert await violations({"uniqueItems": True}, orjson.dumps([{"a": n} for n in range(5000)]).decode()) == []


async def test_no_reference_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        (violation,) = await violations({"not": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/"}}, "1")
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "can't be checked" in violation.message


async def test_endless_work_is_ended_and_later_checks_go_first():
    levels = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    endless = asyncio.create_task(violations({"$defs": levels | {"40": {}}, "$ref": "#/$defs/0"}, "1"))
    await asyncio.sleep(0)
    assert await violations({"const": 1}, "1") == []
    assert not endless.done()
    assert "could not be checked" in (await endless)[0].message


async def test_a_process_that_has_died_is_replaced():
    await violations({}, "1")
    checker._quick._process.kill()
    assert [await violations({"const": 1}, "1") for _ in range(2)] == [[], []]

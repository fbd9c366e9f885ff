import tracemalloc

import orjson
import pytest

from warmslot.pipeline.json_list import JsonList, dumps


def entry(number):
    score = {"id": 1000 + number, "token": f" w{number}", "bytes": [32, 119, 49], "logprob": -number / 7}
    return score | {"top_logprobs": [score] * 20}


def test_it_reads_and_is_written_as_the_list_that_it_was_made_of():
    entries = list(map(entry, range(5)))
    joined = JsonList(JsonList(entries[:2]), entries[2:])
    assert (len(joined), list(joined), joined[-1], joined[1:3]) == (5, entries, entries[-1], entries[1:3])
    assert joined == entries
    assert joined != entries[1:]
    assert dumps({"content": joined}) == orjson.dumps({"content": entries})


def test_a_value_that_is_not_json_is_still_refused():
    with pytest.raises(TypeError):
        dumps({"content": {1}})


def test_it_takes_hardly_more_memory_than_its_text():
    tracemalloc.start()
    try:
        kept = JsonList(map(entry, range(200)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.2 * len(dumps(kept))

"""A reply that the server's parser gives up on."""

import pytest

from warmslot.llamacpp.errors import UnparsableReplyError
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.lease import Lease
from warmslot.plugin import Prompt, Request


class FailingLease(Lease):
    def __init__(self, events):
        self._events = events

    async def stream(self, path, body, listener):
        for event in self._events:
            listener(event)
        raise UnparsableReplyError("Failed to parse input")

    async def post(self, path, body):
        raise AssertionError(path)

    async def raw_reply(self):
        return "In the slot", 3


@pytest.mark.parametrize(("processed", "expected"), [([], ("", 0)), ([5], ("", 0)), ([5, 9], ("In the slot", 3))])
async def test_the_slots_text_is_this_replys_only_once_the_prefill_is_done(processed, expected):
    request = Request(body={"messages": [{"role": "user", "content": "Hi"}]})
    generation = Generation(request, Prompt("Hi"), Prompt("Hi"), request.body, [], [], None)
    events = [{"prompt_progress": {"total": 9, "cache": 0, "processed": tokens}} for tokens in processed]
    await generation.run(FailingLease(events), "/")
    reply = generation.turn.reply
    assert (reply.content, reply.generated_tokens) == expected
    assert request.notes == {"stopped": "unparsable"}

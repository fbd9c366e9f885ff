"""A reply that the server's parser gives up on."""

import pytest

from warmslot.llamacpp.errors import PrefillError, UnparsableReplyError, UpstreamError
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.lease import Lease
from warmslot.pipeline.logprobs import limit_logprobs
from warmslot.plugin import Prompt, Request
from warmslot.validation.choices import fan_out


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


async def failed_after(processed, last_role="user"):
    request = Request(body={"messages": [{"role": last_role, "content": "Hi"}]})
    generation = Generation(request, Prompt("Hi"), Prompt("Hi"), request.body, [], [], None)
    events = [{"prompt_progress": {"total": 9, "cache": 0, "processed": tokens}} for tokens in processed]
    await generation.run(FailingLease(events), "/")
    return generation.turn


async def test_once_the_prefill_is_done_the_reply_is_the_slots_text():
    turn = await failed_after([5, 9])
    assert (turn.reply.content, turn.reply.generated_tokens, turn.reply.prompt_tokens) == ("In the slot", 3, 9)
    assert turn.request.notes == {"stopped": "unparsable"}


@pytest.mark.parametrize("processed", [[], [5]])
async def test_a_failure_before_the_reply_began_is_an_error_and_no_empty_answer(processed):
    with pytest.raises(UpstreamError, match="before the reply began"):
        await failed_after(processed)
    with pytest.raises(PrefillError):
        await failed_after(processed, "assistant")


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_tokens": 7, "n_probs": 100}, 7),
        ({"n_probs": 64}, 8192),
        ({"logprobs": True, "top_logprobs": 16, "n": 8}, 4096),
        ({"logprobs": False, "n_probs": -1}, None),
    ],
)
def test_the_log_probabilities_that_a_call_keeps_are_bounded(fields, tokens):
    request, *_ = fan_out({"messages": [{"role": "user", "content": "Hi"}], **fields}, Request(body={}))
    limit_logprobs(request)
    assert request.max_tokens == tokens

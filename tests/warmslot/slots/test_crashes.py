import pytest

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.slots.crashes import CHARACTERS_A_PIECE, CrashTracker


def chat(text):
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    return RequestContext(Request(body={"messages": messages}), HookRunner({}))


@pytest.mark.parametrize("length", [10, 2 * CHARACTERS_A_PIECE])
async def test_after_three_crashes_a_request_is_refused_until_it_is_changed(length):
    crashes = CrashTracker()
    text = "河" * length
    killer = chat(text)
    await crashes.admit(killer)
    crashes.record(killer, ServerLostError("it died"))
    crashes.record(killer, ServerLostError("it died"))
    with pytest.raises(RequestError, match="died 3 times"):
        crashes.record(killer, ServerLostError("it died"))
    with pytest.raises(RequestError, match="died 3 times"):
        await crashes.admit(chat(text))
    await crashes.admit(chat(text + "?"))

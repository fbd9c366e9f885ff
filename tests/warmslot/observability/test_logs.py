"""What the log says of a failure under the default settings, where it may quote no request."""

import asyncio
import errno
import io
import logging

import pytest

from warmslot.observability import logs
from warmslot.plugin import Plugin, hook


@pytest.fixture(params=["text", "json"])
def begin_log(request, capsys):
    """The function sets logging up as a running service has it, and returns one that reads the log."""

    def begin():
        logs.configure(request.param)
        logs.allow_quotes(False)
        return lambda: capsys.readouterr().err

    return begin


class Mistaken(Plugin):
    hook_seconds = 0.01

    @hook
    async def rewrite_request(self, request):
        text = request.messages[0]["content"]
        match text[2:]:
            case "hang":
                await asyncio.Event().wait()
            case "return":
                return text
            case "disk":
                raise OSError(errno.ENOSPC, text, text)
            case "raise":
                raise TimeoutError(text)
        return None


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("hang", "`Mistaken` did not finish rewrite_request within 0.01 seconds"),
        ("return", "`rewrite_request` must return None, not str"),
        ("disk", "OSError: No space left on device"),
        ("raise", "TimeoutError (set `log_prompts: true` to see its message)"),
    ],
)
async def test_the_log_names_the_cause_and_quotes_no_request(serve, begin_log, mistake, cause):
    proxy = await serve(classes=[Mistaken])
    read = begin_log()
    assert (await proxy.chat(f"zq{mistake}"))[0] == 500
    text = read()
    assert cause in text
    assert "zq" not in text


def test_another_handler_does_not_bring_a_message_into_the_log(begin_log, monkeypatch):
    read = begin_log()
    log = logging.getLogger("warmslot_plugins")
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler(io.StringIO())])
    log.error("It failed", exc_info=KeyError("zqsecret"))
    text = read()
    assert "KeyError" in text
    assert "zq" not in text

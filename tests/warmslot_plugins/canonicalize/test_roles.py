import asyncio

import pytest

from tests.support.templates import Stage, assistant, call, result, system, user
from warmslot.plugin import RequestError
from warmslot_plugins.canonicalize import Canonicalize

IRREGULAR = [
    [system("Aa"), user("Bb"), system("Cc")],
    [user("Aa"), user("Bb")],
    [system("Aa"), assistant("Bb"), user("Cc")],
    [user("Aa"), assistant("Bb"), assistant("Cc"), user("Dd")],
    [user("Aa"), assistant("", tool_calls=[call("{}")]), user("Bb")],
    [user("Aa"), assistant("", tool_calls=[call("{}")]), result("Bb"), user("Cc")],
]


@pytest.mark.parametrize("history", IRREGULAR)
def test_a_template_that_copes_gets_the_history_as_it_is(history):
    stage = Stage("steady", Canonicalize)
    assert stage.prompt(history) == asyncio.run(stage.model.render({"messages": history}))


@pytest.mark.parametrize("history", IRREGULAR)
def test_a_strict_template_refuses_it_unless_it_is_repaired(history):
    with pytest.raises(RequestError):
        Stage("strict", Canonicalize, repair_roles=False).prompt(history)
    stage = Stage("strict", Canonicalize)
    assert stage.prompt([*history, assistant("Yy"), user("Zz")]).startswith(stage.prompt(history))


def test_a_late_system_message_that_the_template_would_lose_is_kept_in_its_place():
    prompt = Stage("moving", Canonicalize).prompt([user("Aa"), assistant("Bb"), system("Cc"), user("Dd")])
    assert prompt.index("Bb") < prompt.index("[System message]\nCc") < prompt.index("Dd")

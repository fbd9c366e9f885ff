"""With `log_prompts` off, no request's text is in a log or a record."""

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import user

FAILING = """
from warmslot.plugin import Plugin, hook

class Failing(Plugin):
    @hook
    def rewrite_request(self, request):
        if request.body.get("user"):
            try:
                {}[request.body["user"]]
            except KeyError as error:
                raise ValueError(request.body["user"]) from error
"""
FIELD = {"type": "string", "pattern": "(?=zqpattern)a", "description": "zqdescription"}
SCHEMA = {"type": "object", "properties": {"zqfield": FIELD}, "required": ["zqfield"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "zqname", "schema": SCHEMA}}
BODIES = [
    {"messages": [user("zqquestion"), {"role": "assistant", "content": "zqprefill"}], "response_format": FORMAT},
    {"response_format": FORMAT},
    {"tools": [{"type": "function", "function": {"name": "zq tool", "parameters": SCHEMA}}]},
    {"grammar": 'root ::= "zqgrammar" zqrule'},
    {"messages": [user("zqlong " * 3000)]},
    {"messages": [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,zqimage"}}])]},
    {"messages": [{"role": "zqrole", "content": "a"}], "stop": ["zqstop"]},
    {"user": "zqplugin"},
    {},
]


@pytest.mark.parametrize("server", [models.llama_server, models.conda_server])
def test_no_log_or_record_quotes_a_request(tmp_path, server):
    (tmp_path / "failing.py").write_text(FAILING)
    model = {"slots": 1, "context": 2048, "args": "-t 1 --log-file own.log"}
    settings = {"llama_server": server(), "log_format": "json", "plugins": {"failing": {"path": "failing.py"}}}
    with Warmslot(tmp_path, model, **settings) as warmslot:
        for body in BODIES:
            _, answer = warmslot.call("/v1/chat/completions", {"messages": [user("zqhello")], "max_tokens": 2} | body)
        warmslot.record(answer)
        wait_for(lambda: "stop processing" in str(warmslot.ok("/admin/logs")), "the server's log")
        routes = ("/admin/view", "/admin/requests", "/admin/logs", "/admin/status", "/metrics")
        texts = {route: warmslot.open(route).read().decode() for route in routes}
    texts |= {"ours": warmslot.log, "theirs": (tmp_path / "own.log").read_text()}
    words = ("question", "prefill", "field", "pattern", "description", "name", " tool", "grammar", "rule", "long")
    words += ("image", "role", "stop", "plugin", "hello")
    assert [(place, word) for place, text in texts.items() for word in words if f"zq{word}" in text] == []
    assert all(word in warmslot.log for word in ("KeyError", "ValueError", "failing.py"))

"""The status page in a browser, the metrics, the log and `warmslot status`."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, Conversation, prose, reused, user
from tests.support.browser import chromium

HOSTILE = "<img src=x onerror=\"document.title='run'\"><b id=injected>"
ODD_NAME = 'it\'s "<i>odd</i>"'
expect.set_options(timeout=30_000)


def with_a_miss(warmslot):
    conversation = Conversation("miss", 40, system=f"Rules: A {HOSTILE} {prose('rules', 100)}")
    answers = [conversation.ask(warmslot), conversation.ask(warmslot)]
    conversation.messages[0]["content"] = conversation.messages[0]["content"].replace("Rules: A", "Rules: B")
    answers.append(conversation.ask(warmslot))
    warmslot.record(answers[-1])
    return answers


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    chat = QUICK | {"model": models.one_layer_model()}
    settings = {"api_keys": [{"key": "boss", "admin": True}, "guest"], "log_prompts": True, "log_format": "json"}
    with Warmslot(tmp_path_factory.mktemp("ui"), models={"chat": chat, ODD_NAME: chat}, key="boss", **settings) as one:
        one.answers = with_a_miss(one)
        yield one


@pytest.fixture
def visit(browser, warmslot):
    def open_page(key="boss", **options):
        page = browser.new_page(**options)
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: requested.append(str(error)))
        page.goto(f"{warmslot.url}/ui")
        page.fill("#key", key)
        page.click("#sign-in button")
        return page

    requested = []
    yield open_page
    for context in browser.contexts:
        context.close()
    assert [url for url in requested if not url.startswith(warmslot.url)] == []


def test_the_page_and_the_metrics_need_admin_rights(visit, warmslot):
    page = visit("guest")
    expect(page.locator("#trouble")).to_contain_text("admin")
    assert page.inner_text("#view") == ""
    for path in ("/metrics", "/admin/view", "/admin/logs", "/admin/history"):
        assert warmslot.open(path, headers={"Authorization": "Bearer guest"}).status == 403


def test_a_miss_is_shown_with_both_texts_as_text(visit):
    page = visit()
    expect(page.locator(".miss")).to_contain_text("message 0 (system) changed")
    assert "volatile_text" in page.inner_text(".miss code")
    held, sent = page.locator(".miss pre").all_inner_texts()
    assert (f"A {HOSTILE}" in held, f"B {HOSTILE}" in sent) == (True, True)
    assert page.locator(".miss mark").all_inner_texts() == ["A", "B"]
    assert (page.title(), page.locator("#injected, h3 i").count()) == ("Warmslot", 0)


def test_the_page_is_live_and_its_buttons_work(visit, warmslot):
    page = visit()
    page.click("text=Server log")
    card = page.locator(".model", has_text="odd")
    card.get_by_role("button", name="Load").click()
    expect(card.locator(".slot")).to_have_count(2)
    warmslot.chat([user("Hello")], model=ODD_NAME)
    expect(card.locator(".slot rect.reused")).to_have_count(1)
    expect(page.locator(".request").first).to_contain_text(ODD_NAME)
    expect(page.locator(".log").first).to_be_visible()

    page.on("dialog", lambda dialog: dialog.accept())
    card.get_by_role("button", name="Erase").click()
    expect(card.locator(".slot rect")).to_have_count(0)
    card.get_by_role("button", name="Unload").click()
    expect(card).to_contain_text("unloaded")
    assert len(warmslot.servers()) == 1


def test_it_suits_a_phone_in_light_and_dark(visit):
    backgrounds = []
    for scheme in ("light", "dark"):
        page = visit(viewport={"width": 360, "height": 740}, color_scheme=scheme)
        page.wait_for_selector(".request")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
        backgrounds.append(page.evaluate("() => parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"))
    assert backgrounds[0] > 200 > 50 > backgrounds[1]


def test_the_metrics_agree_with_the_replies(warmslot):
    families = list(text_string_to_metric_families(warmslot.open("/metrics").read().decode()))
    assert all(family.name.startswith("warmslot_") for family in families)
    samples = {
        (
            sample.name.removeprefix("warmslot_"),
            *(value for label, value in sample.labels.items() if label != "model"),
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("model") == "chat"
    }
    assert samples["reused_tokens_total",] == sum(map(reused, warmslot.answers))
    assert samples["requests_total", "200"] == samples["first_token_seconds_bucket", "+Inf"] == 3
    assert (samples["misses_total", "message"], samples["restarts_total",], samples["queue_length",]) == (1, 0, 0)
    assert samples["plugin_seconds_total", "canonicalize"] > 0


def test_each_json_log_line_is_one_object_with_the_requests_id(warmslot):
    lines = {line.get("id"): line for line in map(json.loads, warmslot.log.splitlines())}
    answer = warmslot.answers[1]
    assert lines[answer["id"].removeprefix("chatcmpl-")]["cached_tokens"] == reused(answer)


def test_the_status_command_finds_the_admin_key(warmslot):
    def status(*args):
        return subprocess.run([sys.executable, "-m", "warmslot", "status", *args], capture_output=True, text=True)

    assert "chat: loaded" in status("--config", warmslot.config_path).stdout
    assert "WARMSLOT_API_KEY" in status("--url", warmslot.url).stderr


def test_prompts_are_shown_nowhere_unless_allowed(tmp_path):
    with Warmslot(tmp_path, QUICK) as warmslot:
        with_a_miss(warmslot)
        wait_for(lambda: "missed" in warmslot.log, "the log line")
        routes = ("/admin/view", "/admin/requests", "/admin/logs", "/admin/status", "/metrics")
        assert not any("onerror" in text for text in (warmslot.log, *(str(warmslot.open(r).read()) for r in routes)))

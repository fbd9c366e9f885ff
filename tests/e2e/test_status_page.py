"""The status page as people use it, in one browser tab, on the fake server."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect

from benchmarks.support import fake_server, models
from benchmarks.support.serving import Endpoint, Warmslot, free_port
from benchmarks.support.talk import user
from tests.support.browser import chromium

LONG = "Qwen3-Coder-30B-A3B-Instruct-UD-Q4_K_XL"
DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 360, "height": 500}
QUICK_CLOCK = "const wait = setTimeout; window.setTimeout = (work, ms) => wait(work, Math.min(ms, 150));"
NAMES = """
from warmslot.plugin import Caller, Plugin, hook

class Names(Plugin):
    @hook
    def authenticate(self, headers):
        return Caller(name="ann") if "X-Ann" in headers else None
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def worker(folder):
    port = free_port()
    with Endpoint([fake_server.program(folder), "--port", str(port)], port, folder / "worker.log") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def warmslot(folder, worker):
    (folder / "junk.gguf").write_text("<html>Not Found</html>")
    (folder / "names.py").write_text(NAMES)
    (folder / "quirks").touch()
    (talkative := folder / "talkative").write_text(
        f'#!/bin/sh\nseq -f "line %g" 50 >&2\nexec {folder}/fake-server "$@"\n'
    )
    talkative.chmod(0o700)
    local = {"model": models.one_layer_model(), "slots": 2, "context": 4096, "preload": False}
    # The second worker is a path that the first does not serve, and so is down.
    remote = {"urls": [worker.url, f"{worker.url}/absent"]}
    configured = {LONG: local | {"replicas": 2}, "small": local, "remote": remote}
    configured |= {"junk": local | {"model": folder / "junk.gguf"}}
    settings = {"api_keys": [{"key": "boss", "admin": True}, "guest"], "plugins": {"names": {"path": "names.py"}}}
    env = {"FAKE_QUIRKS_FILE": str(folder / "quirks")}
    with Warmslot(folder, models=configured, llama_server=talkative, key="boss", env=env, **settings) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page()
        page.add_init_script(QUICK_CLOCK)
        yield page


@pytest.fixture
def page(tab, warmslot):
    tab.set_viewport_size(DESKTOP)
    if tab.url != f"{warmslot.url}/ui":
        tab.goto(f"{warmslot.url}/ui")
    expect(tab.locator("#link")).not_to_have_text("connecting")
    tab.evaluate("() => sessionStorage.setItem('key', 'boss')")
    tab.dispatch_event("body", "visibilitychange")
    expect(tab.locator("#link")).to_have_text("live")
    return tab


def card(page, name=LONG):
    return page.locator(".model").filter(has=page.get_by_role("heading", name=name))


def slow_chat(warmslot, **fields):
    """It goes on until the client leaves, at the end of the block."""
    body, client = {"messages": [user("Hi")], "fake_pause": 0.05} | fields, HTTPConnection("127.0.0.1", warmslot.port)
    client.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": "Bearer boss"})
    return contextlib.closing(client)


def test_an_empty_page_gives_a_request_that_works_when_pasted(page, warmslot):
    steps = page.locator("#first-steps")
    expect(steps).to_contain_text(f"{warmslot.url}/v1,")
    assert steps.get_by_role("link", name="chat page").evaluate("link => link.href") == f"{warmslot.url}/"
    command = shlex.split(steps.locator("pre").inner_text().replace("$KEY", "guest"))
    assert b'"choices"' in subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True).stdout
    expect(steps).to_have_count(0)


@pytest.mark.parametrize("place", ["h3", ".plot"])
def test_a_selection_outlasts_refreshes_and_does_not_stop_them(page, warmslot, place):
    page.locator(place).first.dblclick()
    selected = page.evaluate("() => String(getSelection())")
    assert selected or place == ".plot"
    answer = warmslot.chat([user("Hi")])
    expect(page.locator(f".when[title='{warmslot.record(answer)['id']}']")).to_be_visible()
    assert page.evaluate("() => String(getSelection())") == selected


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_row_says_all_in_words(page, warmslot, size):
    page.set_viewport_size(size)
    record = warmslot.record(warmslot.chat([user("Who?")], {"X-Ann": "1"}))
    row = page.locator(f".request[data-key='{record['id']}']")
    reused, slot = record["cached_tokens"], f"slot {record['replica']}.{record['slot']}"
    expect(row).to_contain_text(f"{LONG} by ann {slot}")
    expect(row).to_contain_text(f"{reused} reused {record['prompt_tokens'] - reused} evaluated 1 generated")
    assert row.locator(".who, .who b").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= size["width"]


def test_a_refused_request_has_a_row_and_a_log_line_but_no_metric(page, warmslot):
    for body, shown in [
        ({"model": "<b>gpt-4o</b>", "messages": [user("Hi")]}, "<b>gpt-4o</b>"),
        ({"model": "remote", "messages": []}, "400 invalid_value"),
    ]:
        warmslot.call("/v1/chat/completions", body)
        expect(page.locator(".request").first).to_contain_text(shown)
    expect(page.locator(".request").nth(1)).to_contain_text("404 model_not_found /v1/chat/completions")
    assert "gpt-4o" in warmslot.log
    assert b"gpt-4o" not in warmslot.open("/metrics").read()


def test_a_failure_is_seen_on_a_phone_can_be_dismissed_and_goes_with_its_cause(page, warmslot, folder):
    page.set_viewport_size(PHONE)
    junk, trouble = card(page, "junk"), page.locator("#trouble")
    expect(junk).to_contain_text("junk.gguf")
    assert "junk.gguf" in warmslot.status("junk")["failure"]
    for is_dismissed in (True, False):
        junk.get_by_role("button", name="Load").click()
        expect(trouble).to_be_in_viewport(ratio=1)
        expect(trouble).to_contain_text("junk.gguf")
        if is_dismissed:
            trouble.get_by_role("button", name="Dismiss").click()
            expect(trouble).to_be_hidden()
    shutil.copy(models.tiny_model(), folder / "junk.gguf")
    warmslot.ok("/admin/load", {"model": "junk"})
    expect(trouble).to_be_hidden()
    expect(junk).not_to_contain_text("junk.gguf")


def test_the_log_is_wide_and_opens_at_its_newest_line(page, warmslot):
    warmslot.ok("/admin/load", {"model": LONG})
    log = page.locator("details", has_text=f"{LONG}/0")
    log.locator("summary").click()
    log.evaluate("log => log.scrollIntoView()")
    expect(log.locator("span").last).to_be_in_viewport()
    expect(log.locator("span").first).not_to_be_in_viewport()
    assert log.bounding_box()["width"] > 0.9 * DESKTOP["width"]


def test_cards_show_each_replica_and_each_worker(page, warmslot, worker):
    warmslot.ok("/admin/load", {"model": LONG})
    expect(card(page).locator(".replica")).to_contain_text(["replica 0 slot 0", "replica 1 slot 0"])
    expect(card(page).locator(".slot")).to_have_count(4)
    expect(card(page, "remote").locator(".worker")).to_contain_text(["0 running", "/absent down"])
    expect(card(page, "remote").get_by_role("button")).to_have_count(0)


def test_a_slot_in_prefill_shows_how_far_it_has_got_and_one_restart_is_singular(page, warmslot, folder):
    warmslot.chat([user("a" * 4000)], model="small")
    (folder / "quirks").write_text("no_progress")
    with slow_chat(warmslot, model="small", messages=[user("a" * 8000)], fake_pause=60):
        expect(card(page, "small").locator(".slot", has_text="prefill")).to_contain_text("prefill 49%")
    (folder / "quirks").write_text("")
    max(warmslot.servers(), key=lambda server: server.create_time()).kill()
    expect(page.locator(".figures")).to_contain_text("1 server restart")
    assert not re.search(r"\b1 (token|restart|server restart)s", page.inner_text("#view"))


def test_unload_says_what_it_waits_for_and_a_second_click_undoes_nothing(page, warmslot):
    with slow_chat(warmslot):
        expect(card(page).locator(".slot .state:not(.dim)")).to_have_count(1)
        unload = card(page).get_by_role("button", name="Unload")
        unload.scroll_into_view_if_needed()
        box = unload.bounding_box()
        page.mouse.click(*(spot := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
        expect(card(page)).to_contain_text("waiting for 1 request to end")
    expect(card(page)).to_contain_text("unloaded")
    assert page.evaluate("spot => document.elementFromPoint(...spot).tagName", spot) != "BUTTON"


def test_the_key_prompt_has_the_focus_plain_words_and_a_way_out(page):
    page.get_by_role("button", name="Sign out").click()
    for key, said in {"wrong": "does not know that key", "guest": "no admin rights"}.items():
        expect(page.locator("#key")).to_be_focused()
        assert (page.inner_text("#view"), page.evaluate("() => sessionStorage.length")) == ("", 0)
        page.keyboard.type(f"{key}\n")
        expect(page.locator("#trouble")).to_contain_text(said)
        assert "`" not in page.inner_text("body")
    page.keyboard.type("boss\n")
    expect(card(page)).to_be_visible()
    expect(page.locator("#trouble")).to_be_hidden()

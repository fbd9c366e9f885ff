"""The status page as people use it, in one browser tab, and on the fake server where that will do."""

import contextlib
import csv
import json
import re
import shlex
import shutil
import subprocess
import time
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect

from benchmarks.support import fake_server, models
from benchmarks.support.serving import Endpoint, Warmslot, free_port, wait_for
from benchmarks.support.talk import ENDLESS, prose, user
from tests.support import encoders
from tests.support.browser import chromium
from warmslot.usage.totals import day_of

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
KEYS = [
    {"key": "boss", "admin": True},
    {"key": "guest", "name": "guest"},
    {"key": "web", "name": "web", "user_header": "X-User"},
    {"key": "night", "name": "night", "background": True},
    {"key": "watcher", "monitor": True},
]
HOSTILE = "<img src=x onerror=\"document.title='run'\"> `a` & 'b'"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


def bare_worker(folder):
    port = free_port()
    return Endpoint([fake_server.program(folder), "--port", str(port)], port, folder / "worker.log")


@pytest.fixture(scope="module")
def worker(folder):
    with bare_worker(folder) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def warmslot(folder, worker):
    (folder / "junk.gguf").write_text("<html>Not Found</html>")
    (folder / "names.py").write_text(NAMES)
    (folder / "quirks").touch()
    (talkative := folder / "talkative").write_text(
        f'#!/bin/sh\n[ -e {folder}/broken ] && echo "error: the device is gone" >&2 && exit 1\n'
        f'seq -f "line %g" 50 >&2\nexec {folder}/fake-server "$@"\n'
    )
    talkative.chmod(0o700)
    local = {"model": models.one_layer_model(), "slots": 2, "context": 4096, "preload": False}
    # The second worker is a path that the first does not serve, and so is down.
    remote = {"urls": [worker.url, f"{worker.url}/absent"]}
    configured = {LONG: local | {"replicas": 2}, "small": local, "remote": remote}
    configured |= {"junk": local | {"model": folder / "junk.gguf"}}
    configured |= {"mended": local | {"model": folder / "mended.gguf"}, "fragile": local | {"replicas": 2}}
    (folder / "mended.gguf").write_text("<html>Not Found</html>")
    settings = {"api_keys": KEYS, "plugins": {"names": {"path": "names.py"}}, "max_loaded_models": 5}
    settings["cache"] = {"shared": folder / "team", "shared_secret": "s" * 32}
    (folder / "team").mkdir()
    env = {"FAKE_QUIRKS_FILE": str(folder / "quirks")}
    with Warmslot(folder, models=configured, llama_server=talkative, key="boss", env=env, **settings) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    """It quotes requests."""
    folder = tmp_path_factory.mktemp("keyless")
    model = {"slots": 1, "context": 4096}
    with Warmslot(folder, model, llama_server=fake_server.program(folder), log_prompts=True) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """On a real server."""
    model = {"slots": 1, "context": 32768, "args": "-t 1"}
    with Warmslot(tmp_path_factory.mktemp("team"), model, key="boss", api_keys=KEYS) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page()
        page.add_init_script(QUICK_CLOCK)
        yield page


@pytest.fixture
def page(tab, warmslot):
    return opened(tab, warmslot)


def opened(tab, warmslot, key="boss"):
    tab.set_viewport_size(DESKTOP)
    if tab.url != f"{warmslot.url}/ui":
        tab.goto(f"{warmslot.url}/ui")
    expect(tab.locator("#link")).not_to_have_text("connecting")
    tab.evaluate("key => sessionStorage.setItem('key', key)", key)
    tab.dispatch_event("body", "visibilitychange")
    expect(tab.locator("#link")).to_have_text("live")
    return tab


def as_key(key, person=None):
    return {"Authorization": f"Bearer {key}"} | ({"X-User": person} if person else {})


def pasted(command, key="guest"):
    words = shlex.split(command.replace("$KEY", key))
    return json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)


def state_of(page, name):
    return card(page, name).locator(".heading .pill").first


def usage_of(page, name):
    return page.locator("#usage tbody tr").filter(has=page.get_by_text(name, exact=True))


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
    assert "choices" in pasted(steps.locator("pre").inner_text())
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
    expect(state_of(page, "remote")).to_have_text("1 of 2 down")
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


def test_usage_is_shown_by_name_and_day_with_names_as_text(page, warmslot):
    used = warmslot.chat([user(prose("usage", 20))], as_key("night"), model="small", max_tokens=3)["usage"]
    for _ in range(2):
        warmslot.chat([user("Hi")], as_key("web", HOSTILE), model="small")
    expect(page.locator("#usage thead")).to_contain_text(day_of(time.time()))
    cells = [f"{used['total_tokens']} (1)", "1", "0", str(used["prompt_tokens"]), "3"]
    expect(usage_of(page, "night").locator("td")).to_have_text(cells)
    expect(usage_of(page, f"web/{HOSTILE}")).to_contain_text("(2)")
    assert (page.title(), page.locator("#view img").count()) == ("Warmslot", 0)

    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert f"web/{HOSTILE}" in [row[1] for row in csv.reader(download.value.path().read_text().splitlines())]
    for field, value, names in [("Find a name", "NIGH", ["night"]), ("Up to", "2001-01-01", [])]:
        page.get_by_label(field).fill(value)
        expect(page.locator("#usage tbody bdi")).to_have_text(names)
        page.get_by_label(field).fill("")
    page.set_viewport_size(PHONE)
    expect(usage_of(page, "night")).to_be_visible()
    assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_person_is_forgotten_only_after_a_confirmation(tab, team):
    page = opened(tab, team)
    name = f"web/bob {HOSTILE}"
    for person in (f"bob {HOSTILE}", "cat"):
        team.record(team.chat([user(prose("secret", 40))], as_key("web", person)))
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    usage_of(page, name).get_by_role("button").click()
    assert questions[0].startswith(f"Forget {name}?")
    assert name in [row["name"] for row in team.ok("/admin/usage")["data"]]

    page.once("dialog", lambda dialog: dialog.accept())
    usage_of(page, name).get_by_role("button").click()
    expect(page.locator("#trouble")).to_contain_text(re.compile("Forgotten. Removed .*records: 1"))
    assert "web/bob" not in page.content()
    expect(usage_of(page, "web/cat")).to_be_visible()
    page.get_by_role("button", name="Dismiss").click()


def test_refused_keys_are_counted_but_opening_the_page_is_not(tab, warmslot):
    before = warmslot.ok("/admin/status")["refused_keys"]
    tab.goto(f"{warmslot.url}/ui")
    tab.evaluate("() => sessionStorage.clear()")
    tab.reload()
    expect(tab.locator("#link")).to_have_text("locked")
    assert warmslot.open("/v1/models", headers=as_key("")).status == 401
    page = opened(tab, warmslot)
    expect(page.locator("#refused")).to_contain_text(f"{before['wrong']} wrong, {before['missing'] + 1} missing")
    expect(page.locator(".request").first).to_contain_text("A call with no key was refused, from 127.0.0.1.")


def test_a_monitor_key_sees_the_models_and_nobody_s_name_or_text(tab, warmslot):
    warmslot.record(warmslot.chat([user("zqtext")], as_key("web", "zqperson"), model="small"))
    warmslot.call("/v1/chat/completions", {"model": "zqmodel", "messages": [user("Hi")]})
    expect(opened(tab, warmslot).locator("#view")).to_contain_text("zqperson")
    page = opened(tab, warmslot, "watcher")
    expect(page.locator("#view")).to_contain_text("need a key with admin rights")
    expect(card(page, "small").locator(".slot")).to_have_count(2)
    expect(page.locator("#view button")).to_have_count(0)
    assert "zq" not in page.content()
    assert b"zq" not in warmslot.open("/admin/view?name=zq", headers=as_key("watcher")).read()


def test_the_shared_tier_is_shown_up_and_down(page, folder):
    expect(page.locator("#shared")).to_contain_text(f"{folder}/team up")
    (folder / "team").rename(folder / "away")
    (folder / "team").touch()
    expect(page.locator("#shared .pill")).to_have_text("down")
    expect(page.locator("#shared .callout")).not_to_be_empty()
    (folder / "team").unlink()
    (folder / "away").rename(folder / "team")


def test_a_paused_reply_is_shown_while_it_waits_and_in_its_row(tab, team):
    body = {"messages": [user("Go on")], **ENDLESS, "max_tokens": 30000, "stream": True}
    page = opened(tab, team)
    with team.open("/v1/chat/completions", body, as_key("night")) as batch:
        batch.read(2000)
        with team.open("/v1/chat/completions", body, as_key("web", "ann")):
            expect(card(page, "chat")).to_contain_text("1 paused")
            expect(page.locator("#paused")).to_have_text("1")
            batch.close()
    expect(page.locator(".request", has_text="by night")).to_contain_text("paused")
    expect(page.locator(".figures")).to_contain_text("0 now; 1 pause since the start")


def test_the_root_can_send_a_message_when_the_server_has_no_chat_page(page, warmslot):
    warmslot.ok("/admin/load", {"model": LONG})
    assert warmslot.open("/", method="HEAD").status == 200
    assert LONG.encode() not in warmslot.open("/").read()
    page.get_by_role("link", name="Chat page", exact=True).click()
    expect(page.locator("main")).to_contain_text("has no chat page")
    assert "choices" in pasted(page.inner_text("#example pre"))

    page.get_by_label("Model").select_option("small")
    page.get_by_label("API key").fill("guest")
    with page.expect_response("**/v1/models"):
        page.keyboard.press("Tab")
    page.get_by_label("Message").fill("long " * 5000)
    page.keyboard.press("Enter")
    expect(page.locator("#turns .bad")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("long " * 5000)
    sent = []

    def shorten(route):
        sent.append([message["role"] for message in route.request.post_data_json["messages"]])
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 2}))

    page.route("**/chat/completions", shorten, times=2)
    for turn in (1, 2):
        page.get_by_label("Message").fill(HOSTILE)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".reply")).to_have_text([re.compile(r"\w{3}")] * turn)
    expect(page.locator("#turns .callout")).to_have_text([HOSTILE] * 2)
    assert sent == [["user"], ["user", "assistant", "user"]]
    page.get_by_role("link", name="Status page").click()
    expect(page.locator(".request").first).to_contain_text("small by guest")


def test_looking_at_the_root_loads_no_model_and_a_message_does(tab, keyless):
    keyless.ok("/admin/unload", {})
    tab.goto(keyless.url)
    expect(tab.locator("main")).to_contain_text("none is running")
    assert keyless.open("/favicon.ico").status == 503
    assert keyless.status()["state"] == "unloaded"
    tab.get_by_label("Message").fill("Hi")
    tab.keyboard.press("Enter")
    expect(tab.locator(".reply")).not_to_be_empty()


def test_a_remote_model_whose_only_worker_has_stopped_is_down(tab, tmp_path):
    with bare_worker(tmp_path) as worker, Warmslot(tmp_path, models={"far": {"urls": [worker.url]}}) as router:
        page = opened(tab, router)
        expect(state_of(page, "far")).to_have_class("pill good")
        worker.stop()
        expect(state_of(page, "far")).to_have_text("down")
        expect(card(page, "far")).to_contain_text("it does not answer")
        expect(page.locator("#down")).to_have_text("Down: far")
        expect(page.locator("#view .good")).to_have_count(0)


def test_a_model_whose_servers_cannot_start_again_is_down_here_and_at_its_router(tab, warmslot, folder, tmp_path):
    others = warmslot.servers()
    warmslot.ok("/admin/load", {"model": "fragile"})
    behind = {"fragile": {"urls": [warmslot.url], "api_key": "guest"}}
    with Warmslot(tmp_path, models=behind) as router:
        (folder / "broken").touch()
        try:
            for server in set(warmslot.servers()) - set(others):
                server.kill()
            page = opened(tab, warmslot)
            expect(state_of(page, "fragile")).to_have_text("down")
            for replica in card(page, "fragile").locator(".replica").all():
                expect(replica).to_contain_text(re.compile("ended by SIGKILL.*line 50.*the device is gone", re.DOTALL))
            expect(state_of(opened(tab, router), "fragile")).to_have_text("down")
            expect(card(page, "fragile")).to_contain_text("ended by SIGKILL")
        finally:
            (folder / "broken").unlink()
    expect(state_of(opened(tab, warmslot), "fragile")).to_have_class("pill good")
    expect(card(page, "fragile").get_by_text("Why it was restarted")).to_have_count(2)
    warmslot.ok("/admin/unload", {"model": "fragile"})


def test_a_failure_follows_the_model_s_file_with_no_load(page, warmslot, folder):
    expect(state_of(page, "mended")).to_have_text("down")
    failure = warmslot.status("mended")["failure"]
    (folder / "mended.gguf").write_bytes(models.tiny_model().read_bytes()[:100])
    wait_for(lambda: warmslot.status("mended")["failure"] not in (failure, None), "the file's new fault")
    shutil.copy(models.tiny_model(), folder / "mended.gguf")
    expect(state_of(page, "mended")).to_have_text("unloaded")
    expect(card(page, "mended")).not_to_contain_text("mended.gguf")
    assert "load" not in warmslot.status("mended")["events"]


def test_with_warmslot_gone_nothing_looks_healthy_and_signing_out_works(tab, worker, tmp_path):
    with Warmslot(tmp_path, models={"far": {"urls": [worker.url]}}, key="boss", api_keys=KEYS) as warmslot:
        page = opened(tab, warmslot)
        expect(state_of(page, "far")).to_have_class("pill good")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator(".good:visible")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#key")).to_be_focused()
    assert (page.inner_text("#view"), page.evaluate("() => sessionStorage.length")) == ("", 0)


@pytest.mark.parametrize(
    ("edit", "marks"),
    [("a green", ["one red", "a green"]), (f"{prose('more', 90)}: one red", ["", "…"])],
    ids=["replaced", "inserted"],
)
def test_an_edit_s_miss_has_a_sentence_that_helps_and_marks_only_the_change(tab, keyless, edit, marks):
    def ask(words):
        question = f"{prose(edit, 30)} {words} {prose('rest', 80)}"
        return keyless.record(keyless.chat([user(question), {"role": "assistant", "content": "Yes."}, user("Why?")]))

    ask("one red")
    record = ask(edit)
    miss = opened(tab, keyless).locator(f".request[data-key='{record['id']}'] .miss")
    expect(miss).to_contain_text("the normal price of an edit")
    held, sent = miss.locator("mark").all_text_contents()
    assert (held, sent[-len(marks[1]) :]) == tuple(marks)
    assert "Remedy: none" not in miss.inner_text() + keyless.log


@pytest.mark.parametrize(
    "body", [{"messages": []}, {"temperature": "hot"}, {"messages": [user("a" * 20_000)]}, {"model": "gpt-4o"}]
)
def test_a_failed_request_s_row_has_the_error_that_its_client_got(page, warmslot, body):
    _, answer = warmslot.call("/v1/chat/completions", {"model": "small", "messages": [user("Hi")]} | body)
    expect(page.locator(".request .message").first).to_have_text(answer["error"]["message"].replace("`", ""))


def test_an_error_that_may_quote_the_request_needs_log_prompts(tab, warmslot, keyless):
    body = {"model": "small", "messages": [user("Hi")], "fake_error": f"zqquoted {HOSTILE}"}
    for server, shown in [(warmslot, "shown only with log_prompts"), (keyless, "zqquoted <img")]:
        assert "zqquoted" in server.call("/v1/chat/completions", body)[1]["error"]["message"]
        expect(opened(tab, server).locator(".request .message").first).to_contain_text(shown)
        assert ("zqquoted" in tab.content()) == (server is keyless)


def test_a_lone_embedding_model_gets_an_example_that_works(tab, tmp_path):
    model = {"model": encoders.write_bert(tmp_path / "embed.gguf", classifier=False)}
    with Warmslot(tmp_path, models={"embed": model}) as warmslot:
        page = opened(tab, warmslot)
        expect(page.locator("#first-steps")).not_to_contain_text("chat")
        command = page.inner_text("#first-steps pre")
        assert pasted(command)["data"][0]["embedding"]

"""The one way that models and servers are downloaded, against a host on loopback that misbehaves."""

import hashlib
import logging
import random
import sys
import time
from email.utils import formatdate

import pytest

from tests.support.fake_releases import FakeReleases
from warmslot.errors import SetupError
from warmslot.provision import progress, retries, transfer
from warmslot.provision.retries import TransientError
from warmslot.provision.transfer import Content, Link

BODY = random.Random(0).randbytes(100_000)
CONTENT = Content("m.gguf", len(BODY), hashlib.sha256(BODY).hexdigest())


@pytest.fixture
def host():
    with FakeReleases() as host:
        host.files["m"] = BODY
        host.share = 0.9
        yield host


@pytest.fixture
def target(tmp_path):
    return tmp_path / "blob"


@pytest.fixture
def fetch(host, target, pauses):
    def fetch(content=CONTENT, path="storage/m", **link):
        transfer.download(Link(f"{host.url}/{path}", **link), content, target)
        assert not transfer.partial_of(target).exists()
        return target.read_bytes()

    return fetch


@pytest.mark.parametrize("fault", ["cut", "stall"])
@pytest.mark.parametrize(("ignores_range", "starts"), [(False, [0, 90_000]), (True, [0, 0])])
def test_a_cut_or_a_stall_is_made_good(host, fetch, fault, ignores_range, starts):
    setattr(host, fault, "m")
    host.times = 1
    host.ignores_range = ignores_range
    assert fetch(stall_seconds=0.5) == BODY
    assert host.starts == starts


def test_a_download_that_is_given_up_goes_on_in_the_next_run(host, fetch, target, pauses):
    host.cut = "m"
    with pytest.raises(TransientError, match="cut off"):
        fetch()
    assert (pauses, target.exists()) == (list(retries.LATER_PAUSES), False)
    host.cut = None
    host.starts.clear()
    assert (fetch(), host.starts) == (BODY, [90_000])


def test_cuts_do_not_add_up_while_the_download_advances(host, fetch, monkeypatch):
    monkeypatch.setattr(transfer, "RANGE_BYTES", 10_000)
    host.answers = [(503, {}), (503, {}), None] * 10
    assert fetch() == BODY
    assert host.starts == list(range(0, 100_000, 10_000))


@pytest.mark.parametrize(
    ("answer", "pause"),
    [
        ((429, {"Retry-After": "7"}), 7),
        ((429, {"Retry-After": formatdate(0, usegmt=True)}), 0),
        ((429, {"RateLimit": '"resolvers";r=0;t=55'}), 55),
        ((429, {"Retry-After": "soon"}), 0.5),
        ((403, {"Retry-After": "60"}), 60),
        ((502, {}), 0.5),
        ((200, {}, b"<html>Sign in"), 0.5),
        ((206, {"Content-Range": "bytes 0-4/100000"}, BODY[:5]), 0.5),
    ],
)
def test_a_passing_answer_is_waited_out_and_spoils_nothing(host, fetch, target, pauses, answer, pause):
    transfer.partial_of(target).write_bytes(BODY[:10])
    host.answers = [answer]
    assert (fetch(), pauses, host.starts) == (BODY, [pause], [10])


def test_a_refusal_or_a_long_limit_is_not_waited_for(host, fetch, pauses):
    reset = str(int(time.time()) + 3000)
    host.answers = [(403, {}), (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": reset})]
    with pytest.raises(retries.RefusedError, match="HTTP 403"):
        fetch()
    with pytest.raises(TransientError, match=r"rate limit.*Try again in 50 minutes"):
        fetch()
    assert not pauses


@pytest.mark.parametrize(("left", "starts"), [(b"wrong", [5, 0]), (BODY, []), (BODY + b"!", [0])], ids=len)
def test_what_an_earlier_run_left_is_verified_too(host, fetch, target, left, starts):
    transfer.partial_of(target).write_bytes(left)
    assert (fetch(), host.starts) == (BODY, starts)


def test_a_small_file_is_held_to_its_id_in_git(host, fetch):
    host.files["m"] = b"hello\n"
    host.flips = 1
    assert fetch(Content("m", 6, "ce013625030ba8dba906f756967f9e9ca394464a")) == b"hello\n"


def test_only_the_rest_needs_room(fetch, target, monkeypatch):
    usage = transfer.shutil.disk_usage(target.parent)._replace(free=20_000)
    monkeypatch.setattr(transfer.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SetupError, match="MB are free"):
        fetch()
    transfer.partial_of(target).write_bytes(BODY[:90_000])
    assert fetch() == BODY


def test_a_token_follows_no_redirect_to_another_host_and_prevails_over_netrc(host, fetch, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ann password made-up")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with FakeReleases() as cdn:
        cdn.files["m?signed=%7E%2A"] = BODY
        host.answers = [(307, {"Location": "/moved"}), (302, {"Location": f"{cdn.url}/storage/m?signed=%7E%2A"})]
        assert fetch(headers={"authorization": "Bearer made-up"}) == BODY
    tokens = [headers.get_all("Authorization") == ["Bearer made-up"] for _, headers in host.requests + cdn.requests]
    assert tokens == [True, True, False]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(fetch, capsys, caplog, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    caplog.set_level(logging.INFO)
    fetch()
    assert ("100.0/100.0 kB" in capsys.readouterr().err) == is_terminal
    assert ("m.gguf: 100% of 100.0 kB" in caplog.text) != is_terminal

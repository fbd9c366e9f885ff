"""Every connection here is to a loopback server of the test's own. Other addresses meet only the pure rule."""

import os
import socket
from ipaddress import ip_network

import pytest
from aiohttp.abc import AbstractResolver
from hypothesis import given
from hypothesis import strategies as st

from tests.support.gallery import Gallery
from warmslot_plugins.images.errors import ImageError
from warmslot_plugins.images.fetching import fetch, may_reach
from warmslot_plugins.images.settings import UrlSettings

OPEN, CLOSED = "127.0.0.1", "127.0.0.2"
PRIVATE = ["0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"]
PRIVATE += ["192.0.0.0/24", "192.168.0.0/16", "224.0.0.0/3"]


class FakeResolver(AbstractResolver):
    NAMES = {"open.test": [OPEN], "closed.test": [CLOSED], "both.test": [CLOSED, OPEN]}  # noqa: RUF012

    async def resolve(self, host, port=0, family=0):
        if host not in self.NAMES:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [common | {"host": address} for address in self.NAMES[host]]

    async def close(self):
        """It holds nothing."""


@pytest.fixture
def gallery():
    with Gallery(OPEN) as gallery:
        gallery.pages["/a"] = b"picture"
        yield gallery


@pytest.fixture
def closed():
    with Gallery(CLOSED) as gallery:
        gallery.pages["/a"] = b"secret"
        yield gallery
        assert gallery.connections == 0


async def get(url, **settings):
    return (await fetch(url, UrlSettings(**{"allow": [OPEN]} | settings), 1000, FakeResolver())).file


@given(st.sampled_from(PRIVATE).flatmap(lambda network: st.ip_addresses(network=network)))
def test_no_spelling_of_a_private_address_may_be_reached_unless_allowed(address):
    high, low = divmod(int(address), 1 << 16)
    for host in (str(address), f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{high:x}:{low:x}::1"):
        assert not may_reach(host, [])
        assert may_reach(host, [ip_network(address)])
    assert not may_reach(f"::{address}", [])


def test_only_public_addresses_may_be_reached():
    hosts = ["::", "::1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff02::1", "2130706433", "localhost"]
    public = ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]
    assert [host for host in hosts + public if may_reach(host, [])] == public


async def test_an_allowed_address_is_fetched_through_names_and_redirects(gallery):
    gallery.pages |= {"/1": f"http://open.test:{gallery.server_port}/2", "/2": "/a"}
    assert await get(f"http://both.test:{gallery.server_port}/1", redirects=2) == b"picture"
    assert gallery.requests == ["/1", "/2", "/a"]


@pytest.mark.parametrize("host", [CLOSED, "closed.test", f"[::ffff:{CLOSED}]", f"open.test@{CLOSED}"])
async def test_another_is_refused_at_once_after_resolving_and_after_a_redirect(gallery, closed, host):
    gallery.pages["/go"] = url = f"http://{host}:{closed.server_port}/a"
    for start in (url, f"{gallery.url}/go"):
        with pytest.raises(ImageError, match="not public"):
            await get(start)
    assert gallery.requests == ["/go"]


@pytest.mark.parametrize("settings", [{"allow": []}, {"fetch": False}])
async def test_loopback_is_refused_by_default_and_fetching_can_be_off(gallery, settings):
    with pytest.raises(ImageError) as refusal:
        await get(f"{gallery.url}/a", **settings)
    assert (refusal.value.code, gallery.connections) == ("image_url_refused", 0)


def unannounced(handler):
    handler.begin(200, {})
    handler.wfile.write(b"x" * 100_000)


def announced(handler):
    handler.begin(200, {"Content-Length": 10**9})
    handler.server.closing.wait(20)


def dripping(handler):
    handler.begin(200, {})
    for _ in range(500):
        if not handler.server.closing.wait(0.05):
            handler.wfile.write(b"x")


@pytest.mark.parametrize(
    ("page", "settings", "problem"),
    [
        (unannounced, {}, "limit of 1000 bytes"),
        (announced, {}, "limit of 1000 bytes"),
        (dripping, {"seconds": 0.3}, "more than 0.3 seconds"),
        ("/page", {}, "redirects more than 3 times"),
        ("/a", {"redirects": 0}, "redirects more than 0 times"),
        ("file:///nowhere.png", {}, r"not an http\(s\) URL"),
        ("http://unknown.test/", {}, "name is not known"),
        (None, {}, "status 404"),
        (lambda handler: handler.begin(200, {"Content-Length": 9}), {}, "broke off"),
    ],
)
async def test_each_limit_and_failure_is_named(gallery, page, settings, problem):
    gallery.pages["/page"] = page
    with pytest.raises(ImageError, match=problem):
        await get(f"{gallery.url}/page", **settings)


@pytest.mark.parametrize(("url", "problem"), [("file:///nowhere.png", "not fetched"), ("http://", "malformed")])
async def test_other_urls_are_refused(url, problem):
    with pytest.raises(ImageError, match=problem):
        await get(url)


async def test_a_file_url_reaches_the_media_folder_and_nothing_outside_it(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "sea.png").write_bytes(b"sea")
    (folder / "large.png").write_bytes(bytes(1001))
    (secret := tmp_path / "media-secret.png").write_bytes(b"secret")
    (folder / "link.png").symlink_to(secret)
    os.mkfifo(folder / "pipe")
    settings = UrlSettings(folder=folder)
    for name in ("sea.png", "//sea.png"):
        assert (await fetch(f"file://{name}", settings, 1000)).file == b"sea"
    for name in ("../media-secret.png", secret, "link.png", "../media/sea.png", "pipe", "", "a\0", "a" * 5000):
        with pytest.raises(ImageError, match="no such file"):
            await fetch(f"file://{name}", settings, 1000)
    with pytest.raises(ImageError, match="limit of 1000 bytes"):
        await fetch("file://large.png", settings, 1000)

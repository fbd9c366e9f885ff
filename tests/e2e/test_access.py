"""Keys, scopes, limits, and the rules for browsers."""

import contextlib
import http.client

import pytest

from benchmarks.support.forcing import scripted
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import prose, reused, user

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hello")], "max_tokens": 1}
KEYS = [
    "plain",
    {"key": "boss", "admin": True},
    {"key": "ann", "scope": "team"},
    {"key": "bob", "scope": "team"},
    {"key": "hasty", "requests_per_minute": 1},
    {"key": "single", "max_concurrent": 1},
]


def with_a_page(folder):
    """A distribution's build may have no chat page of its own."""
    (folder / "index.html").write_text("<p>Chat</p>")
    model = scripted(folder, "steady")
    return model | {"args": [*model["args"], "--path", folder]}


def bearer(key, **headers):
    return {"Authorization": f"Bearer {key}"} | {name.replace("_", "-"): value for name, value in headers.items()}


def outcome(endpoint, path, body=None, headers=None, method=None):
    with endpoint.open(path, body, headers, method) as response:
        return response.status, response.headers


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    with Warmslot(folder, with_a_page(folder), api_keys=KEYS) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyless")
    settings = {"cors_origins": ["https://chat.example"], "allowed_hosts": ["*.lab.example"]}
    with Warmslot(folder, with_a_page(folder), **settings) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    "path",
    ["/v1/models", "/props", "/admin/status", "/%61dmin/status", "/v1/responses/a", "/slots"],
)
def test_a_get_needs_a_key(keyed, path):
    assert outcome(keyed, path)[0] == 401


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/v1/embeddings", "/tokenize", "/infill"])
def test_a_post_needs_the_right_key(keyed, path):
    assert outcome(keyed, path, HELLO)[0] == outcome(keyed, path, HELLO, bearer("wrong"))[0] == 401


def test_health_and_the_chat_page_need_none(keyed):
    assert outcome(keyed, "/health")[0] == outcome(keyed, "/")[0] == 200


def test_either_header_carries_the_key_under_any_host_name(keyed):
    for headers in (bearer("plain"), {"x-api-key": "plain"}, bearer("none", x_api_key="plain", Host="llm.example")):
        assert outcome(keyed, CHAT, HELLO, headers)[0] == 200


def test_admin_routes_need_admin_rights(keyed):
    statuses = [outcome(keyed, "/admin/status", None, bearer(key))[0] for key in ("boss", "plain", "ann")]
    assert statuses == [200, 403, 403]


def test_a_prefix_is_shared_only_within_a_scope(keyed):
    def shares(first, second):
        messages = [user(prose(f"{first} {second}", 50))]
        keyed.chat(messages, first)
        return reused(keyed.chat(messages, second)) > 0

    narrowed = bearer("ann", X_Warmslot_Scope="a")
    assert shares(bearer("ann"), bearer("bob"))
    assert shares(narrowed, bearer("bob", X_Warmslot_Scope="a"))
    assert not shares(bearer("ann"), bearer("plain"))
    assert not shares(narrowed, bearer("ann"))
    assert not shares(narrowed, bearer("plain", X_Warmslot_Scope="a"))


def test_a_rate_limit_says_when_to_come_back(keyed):
    assert outcome(keyed, CHAT, HELLO, bearer("hasty"))[0] == 200
    status, headers = outcome(keyed, CHAT, HELLO, bearer("hasty"))
    assert status == 429
    assert 1 <= int(headers["Retry-After"]) <= 60


def test_a_client_that_leaves_gives_its_place_back(keyed):
    def status():
        return outcome(keyed, CHAT, HELLO, bearer("single"))[0]

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", keyed.port)) as unfinished:
        unfinished.request("POST", CHAT, b"{", bearer("single", Content_Length="100"))
        wait_for(lambda: status() == 429, "the limit to be reached")
    wait_for(lambda: status() == 200, "the place to be free")


def test_the_request_id_names_the_record_and_the_log_has_no_prompt(keyless):
    body = {"messages": [user("A private matter")], "max_tokens": 1, "stream": True}
    with keyless.open(CHAT, body) as response:
        response.read()
    identity = response.headers["X-Request-Id"]
    assert keyless.record({"id": identity})["status"] == 200
    assert identity in keyless.log
    assert "private matter" not in keyless.log
    assert outcome(keyless, "/absent")[1]["X-Request-Id"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "host.docker.internal:8080"}, 200),
        ({"Host": "gpu.lab.example"}, 200),
        ({"Host": "rebound.example:8080", "Origin": "http://rebound.example:8080"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
    ],
)
def test_a_web_page_cannot_drive_a_keyless_instance(keyless, headers, status):
    assert outcome(keyless, CHAT, HELLO, headers)[0] == outcome(keyless, "/", None, headers)[0] == status
    assert outcome(keyless, "/health", None, headers)[0] == 200


def test_cors_is_off_but_for_listed_origins(keyed, keyless):
    listed = {"Origin": "https://chat.example"}
    asking = listed | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    status, headers = outcome(keyless, CHAT, None, asking, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    for body in (HELLO, HELLO | {"stream": True}, {}):
        assert outcome(keyless, CHAT, body, listed)[1]["Access-Control-Allow-Origin"] == "https://chat.example"
    assert outcome(keyed, CHAT, None, asking, "OPTIONS")[0] == 403
    assert "Access-Control-Allow-Origin" not in outcome(keyed, CHAT, HELLO, bearer("plain") | listed)[1]

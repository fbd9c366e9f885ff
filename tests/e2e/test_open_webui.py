"""A real Open WebUI in front of one key. It retrieves from a document with Warmslot's own embeddings."""

import subprocess
import sys

import httpx
import pytest

from benchmarks.support import models, programs
from benchmarks.support.serving import Endpoint, Warmslot, free_port
from benchmarks.support.talk import TURN_MARKUP, prose, user
from tests.support import minilm

pytestmark = pytest.mark.slow

VERSION = "0.12.4"
KEYS = [{"key": "ops", "admin": True}, {"key": "web", "name": "web", "user_header": "X-OpenWebUI-User-Email"}]
PLUGINS = {"volatile_text": {"tags": ["context"]}}
ON = ("ENABLE_FORWARD_USER_INFO_HEADERS", "BYPASS_MODEL_ACCESS_CONTROL", "OFFLINE_MODE")
OFF = ("ENABLE_OLLAMA_API", "ENABLE_VERSION_UPDATE_CHECK", "ANONYMIZED_TELEMETRY")
MISSING = ("chromadb==1.5.9", "pydub==0.25.1", "azure-storage-blob==12.29.0", "google-cloud-storage==3.9.0")
"""From the short list of its requirements."""
PASSWORD = "a long password"


def install(folder):
    """Its short list of requirements spares gigabytes of torch."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", f"open-webui=={VERSION}"], check=True)
    (requirements,) = folder.glob("lib/*/site-packages/requirements-slim.txt")
    subprocess.run([*pip, "--requirement", requirements, *MISSING], check=True)


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    chat = {"model": models.one_layer_model(), "args": "-t 1 -n 8"}
    embed = {"model": minilm.embedder().gguf(), "args": "-t 1"}
    folder = tmp_path_factory.mktemp("warmslot")
    with Warmslot(folder, models={"chat": chat, "embed": embed}, key="ops", api_keys=KEYS, plugins=PLUGINS) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def people(warmslot, tmp_path_factory):
    """A client for each of two people who have signed in."""
    folder, port = tmp_path_factory.mktemp("open-webui"), free_port()
    env = (
        dict.fromkeys(ON, "true")
        | dict.fromkeys(OFF, "false")
        | {"DATA_DIR": str(folder), "WEBUI_SECRET_KEY": "s" * 32}
    )
    for prefix in ("", "RAG_"):
        env |= {f"{prefix}OPENAI_API_BASE_URL": f"{warmslot.url}/v1", f"{prefix}OPENAI_API_KEY": "web"}
    env |= {"RAG_EMBEDDING_ENGINE": "openai", "RAG_EMBEDDING_MODEL": "embed"}
    program = programs.prepared(f"open-webui-{VERSION}", install) / "open-webui"
    with Endpoint([program, "serve", "--host", "127.0.0.1", "--port", port], port, folder / "log", env) as app:

        def account(route, name):
            fields = {"name": name, "email": f"{name}@example.com", "password": PASSWORD, "role": "user"}
            return app.ok(f"/api/v1/auths/{route}", fields)["token"]

        app.key = account("signup", "admin")
        yield [
            httpx.Client(base_url=app.url, headers={"Authorization": f"Bearer {account('add', name)}"}, timeout=120)
            for name in ("ann", "bob")
        ]


def ask(warmslot, person, messages, **fields):
    """Adds the reply to `messages`, and returns its record."""
    answer = person.post("/api/chat/completions", json={"model": "chat", "messages": messages, **fields})
    answer = answer.raise_for_status().json()
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return warmslot.record(answer)


def test_two_people_are_kept_apart_and_counted_apart(warmslot, people):
    ann, bob = people
    records = [ask(warmslot, person, [user(prose("same", 300))]) for person in (ann, bob, ann)]
    assert [record["caller"] for record in records] == [f"web/{name}@example.com" for name in ("ann", "bob", "ann")]
    assert [record["cached_tokens"] for record in records] == [0, 0, records[0]["prompt_tokens"] - 1]
    rows = warmslot.ok("/admin/usage?model=chat")["data"]
    assert {row["name"]: row["requests"] for row in rows} == {"web/ann@example.com": 2, "web/bob@example.com": 1}


@pytest.mark.parametrize(("tokens", "fields"), [(1500, {"context": "full"}), (400, {})], ids=["whole", "retrieved"])
def test_a_chat_with_a_document_stays_warm(warmslot, people, tokens, fields):
    ann, _ = people
    upload = {"file": ("notes.txt", prose(f"{tokens} {fields}", tokens), "text/plain")}
    file = ann.post("/api/v1/files/?process_in_background=false", files=upload).raise_for_status().json()
    messages, records = [], []
    for turn in range(4):
        messages.append(user(prose(f"{tokens} {fields} {turn}", 20)))
        records.append(ask(warmslot, ann, messages, files=[{"type": "file", "id": file["id"], **fields}]))
    assert records[0]["prompt_tokens"] > tokens
    assert all(one["prompt_tokens"] - one["cached_tokens"] <= 20 + TURN_MARKUP for one in records[1:])

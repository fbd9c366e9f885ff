"""Enough of the Hugging Face Hub's HTTP interface for the real client to list and download."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {file name: bytes}
        self.refusals = {}  # name -> (status, error code)
        self.flips = 0  # This many of the next downloads have a flipped bit.
        self.lists_digests = False
        self.requests = []
        self.downloads = []
        self.stall = None  # A file that stops half way, until `resume` is set.
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        repo, _, file = path.lstrip("/").partition(f"/resolve/{COMMIT}/")
        if repo in hub.refusals or repo not in hub.repos:
            status, code = hub.refusals.get(repo, (404, "RepoNotFound"))
            self._begin(status, b"", {"X-Error-Code": code})
        elif file:
            self._send_file(file, hub.repos[repo][file])
        else:
            siblings = [{"rfilename": name, "size": len(body)} for name, body in hub.repos[repo].items()]
            for file in siblings if hub.lists_digests else []:
                digest = hashlib.sha256(hub.repos[repo][file["rfilename"]]).hexdigest()
                file["lfs"] = {"sha256": digest, "size": file["size"], "pointerSize": 130}
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
            self._begin(200, body, {"Content-Type": "application/json"})
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, name, body):
        hub = self.server
        self._begin(200, body, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": COMMIT})
        if self.command == "HEAD":
            return
        hub.downloads.append(name)
        if hub.flips:
            hub.flips -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        half = len(body) // 2
        self.wfile.write(body[:half])
        if name == hub.stall:
            hub.stalled.set()
            hub.resume.wait()
        with suppress(ConnectionError):
            self.wfile.write(body[half:])

    def _begin(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """Keep quiet."""

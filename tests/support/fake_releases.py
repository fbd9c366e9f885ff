"""Enough of GitHub's release API, and its downloads, to install llama.cpp from."""

import hashlib
import io
import json
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from warmslot.llamacpp.binary import REQUIRED_FLAGS

GPU = "  GPU0: Card (8000 MiB, 7000 MiB free)"


def server_script(name="", devices=""):
    """Passes for llama-server, and says `name` when given no option. `devices` is shell."""
    return (
        f"#!/bin/sh\ncase $1 in\n--help) echo --ctx-size {' '.join(REQUIRED_FLAGS)} ;;\n"
        f"--list-devices) {devices} ;;\n*) echo {name} ;;\nesac\n"
    )


def tarball(files, folder="llama"):
    """`files` maps names to the text of programs, or to the attributes of other members."""
    with tarfile.open(fileobj=(body := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            data = content.encode() if isinstance(content, str) else b""
            member.mode, member.size = 0o755, len(data)
            for attribute, value in content.items() if isinstance(content, dict) else ():
                setattr(member, attribute, value)
            archive.addfile(member, io.BytesIO(data))
    return body.getvalue()


class FakeReleases(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listings = {}  # tag -> assets
        self.files = {}  # name -> bytes
        self.refusal = None  # (status, headers, body) for every request
        self.requests = []  # (path, headers)
        self.downloads = []
        self.cut = None  # A file whose connection closes half way.
        self.stall = None  # A file that stops half way, until `resume` is set.
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def publish(self, tag, name, body, **fields):
        self.files[name] = body
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        address = f"{self.url}/download/{tag}/{name}"
        asset = {"name": name, "size": len(body), "digest": digest, "browser_download_url": address}
        self.listings.setdefault(tag, []).append(asset | fields)
        return name

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append((self.path, self.headers))
        name = self.path.rpartition("/")[2]
        if site.refusal:
            self._send(*site.refusal)
        elif self.path.startswith("/download/"):  # As GitHub's do, downloads lead elsewhere.
            self._send(302, {"Location": f"/storage/{name}"})
        elif self.path.startswith("/storage/") and name in site.files:
            self._send_file(name, site.files[name])
        elif name in site.listings and self.path == ("/latest" if name == "latest" else f"/tags/{name}"):
            self._send(200, {}, json.dumps({"assets": site.listings[name]}).encode())
        else:
            self._send(404, {})

    def _send_file(self, name, body):
        site, half = self.server, len(body) // 2
        site.downloads.append(name)
        self._send(200, {"Content-Length": str(len(body))}, body[:half])
        if name == site.stall:
            site.stalled.set()
            site.resume.wait()
        if name != site.cut:
            with suppress(ConnectionError):
                self.wfile.write(body[half:])

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        """Keep quiet."""

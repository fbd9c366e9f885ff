"""Enough of GitHub's release API, and its downloads, to install llama.cpp from."""

import hashlib
import io
import json
import tarfile

from tests.support.fake_files import FileHandler, FileHost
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


class FakeReleases(FileHost):
    def __init__(self):
        super().__init__(_Handler)
        self.listings = {}  # tag -> assets
        self.files = {}  # name -> bytes
        self.refusal = None  # (status, headers, body) for every request

    def publish(self, tag, name, body, **fields):
        self.files[name] = body
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        address = f"{self.url}/download/{tag}/{name}"
        asset = {"name": name, "size": len(body), "digest": digest, "browser_download_url": address}
        self.listings.setdefault(tag, []).append(asset | fields)
        return name


class _Handler(FileHandler):
    def answer(self):
        site = self.server
        name = self.path.rpartition("/")[2]
        if site.refusal:
            self.send(*site.refusal)
        elif self.path.startswith("/download/"):  # As GitHub's do, downloads lead elsewhere.
            self.send(302, {"Location": f"/storage/{name}"})
        elif self.path.startswith("/storage/") and name in site.files:
            self.send_file(name, site.files[name])
        elif name in site.listings and self.path == ("/latest" if name == "latest" else f"/tags/{name}"):
            self.send(200, {}, json.dumps({"assets": site.listings[name]}).encode())
        else:
            self.send(404, {})

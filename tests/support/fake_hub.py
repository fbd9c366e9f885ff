"""Enough of the Hugging Face Hub's HTTP interface for the real client to list and download."""

import hashlib
import json
from urllib.parse import unquote, urlsplit

from tests.support.fake_files import FileHandler, FileHost

COMMIT = "c0ffee" + "0" * 34


class FakeHub(FileHost):
    def __init__(self):
        super().__init__(_Handler)
        self.repos = {}  # name -> {file name: bytes}
        self.refusals = {}  # name -> (status, error code)
        self.lists_digests = False


class _Handler(FileHandler):
    def answer(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        repo, _, file = path.lstrip("/").partition(f"/resolve/{COMMIT}/")
        if repo in hub.refusals or repo not in hub.repos:
            status, code = hub.refusals.get(repo, (404, "RepoNotFound"))
            self.send(status, {"X-Error-Code": code, "Retry-After": "0"} if status == 429 else {"X-Error-Code": code})
        elif file:
            body = hub.repos[repo][file]
            self.send_file(file, body, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": COMMIT})
        else:
            siblings = [{"rfilename": name, "size": len(body)} for name, body in hub.repos[repo].items()]
            for file in siblings if hub.lists_digests else []:
                digest = hashlib.sha256(hub.repos[repo][file["rfilename"]]).hexdigest()
                file["lfs"] = {"sha256": digest, "size": file["size"], "pointerSize": 130}
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
            self.send(200, {"Content-Type": "application/json"}, body)

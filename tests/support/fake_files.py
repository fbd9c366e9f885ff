"""A host of files on loopback, on a network as bad as a test asks for."""

import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileHost(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (path, headers)
        self.answers = []  # (status, headers, body) for the next requests of any kind. None lets one through.
        self.downloads = []
        self.starts = []  # Where in its file each download began.
        self.ignores_range = False
        self.flips = 0  # This many of the next downloads have a flipped bit.
        self.share = 0.5  # Where in the file `cut` and `stall` strike.
        self.cut = None  # A file whose connection closes there.
        self.stall = None  # A file that stops there, until `resume` is set.
        self.times = float("inf")  # How often they strike.
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()


class FileHandler(BaseHTTPRequestHandler):
    """A subclass has `answer`."""

    def do_GET(self):
        host = self.server
        host.requests.append((self.path, self.headers))
        with suppress(ConnectionError):
            if host.answers and (scripted := host.answers.pop(0)):
                self.send(*scripted)
            else:
                self.answer()

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, body, headers=None):
        host, size, headers = self.server, len(body), dict(headers or {})
        asked = not host.ignores_range and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.send(206 if asked else 200, headers | {"Content-Length": str(end - start)})
        if self.command == "HEAD":
            return
        host.downloads.append(name)
        host.starts.append(start)
        if host.flips:
            host.flips -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        if name in (host.cut, host.stall) and host.times:
            host.times -= 1
            middle = max(start, int(size * host.share))
            self.wfile.write(body[start:middle])
            if name == host.cut:
                return
            host.stalled.set()
            host.resume.wait()
            start = middle
        self.wfile.write(body[start:end])

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep quiet."""

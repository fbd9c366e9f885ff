"""A loopback server that hands out pictures."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Gallery(ThreadingHTTPServer):
    """`pages` maps a path to bytes, to a URL to redirect to, or to a function that is given the handler."""

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.pages = {}
        self.requests = []
        self.connections = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        page = self.server.pages.get(self.path)
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, bytes):
                self.begin(200, {"Content-Length": len(page)})
                self.wfile.write(page)
            else:
                self.begin(302 if page else 404, {"Location": page} if page else {})

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """Keep quiet."""

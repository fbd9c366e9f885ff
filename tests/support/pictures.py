"""Pictures for tests and benchmarks, and a loopback server that hands them out."""

import base64
import contextlib
import io
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pillow_heif
from PIL import ExifTags, Image


def noise(seed, size=(64, 64)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_of(image, kind="PNG", orientation=None, **options):
    if kind == "HEIF":
        pillow_heif.register_heif_opener()
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(image, kind="PNG", **options):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image, kind, **options)).decode()


def uri(image, kind="PNG", **options):
    """Always declared as a PNG, as clients do."""
    return f"data:image/png;base64,{b64(image, kind, **options)}"


def part(url):
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else uri(url)}}


def showing(*pieces, role="user"):
    """A message of texts, pictures and ready-made parts."""

    def as_part(piece):
        return {"type": "text", "text": piece} if isinstance(piece, str) else part(piece)

    return {"role": role, "content": [piece if isinstance(piece, dict) else as_part(piece) for piece in pieces]}


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2])))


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

"""Servers on the loopback address, for tests and benchmarks of remote files."""

import os
import re
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(403)

    def send_head(self):
        return self.send_error(403) if "signature=stale" in self.path else super().send_head()

    def do_HEAD(self):
        self._count(0)
        super().do_HEAD()

    def do_GET(self):
        path, asked = (
            self.translate_path(self.path),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if not (asked and self.server.ranges and os.path.isfile(path)):
            self._count(os.path.getsize(path) if os.path.isfile(path) else 0)
            return super().do_GET()
        start = int(asked[1])
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(int(asked[2]) + 1 - start)
        self._count(len(data))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{os.path.getsize(path)}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return None

    def _count(self, size):
        self.server.requests.append((self.command, self.path, size))
        time.sleep(self.server.delay)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on a body that they did not ask for."""


@contextmanager
def http_server(folder, *, delay=0.0, ranges=True, lists=True):
    """Serves a folder at `url`, after `delay` seconds. `requests` has each one's method, path and bytes."""
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=str(folder))) as server:
        server.delay, server.ranges, server.lists, server.requests = delay, ranges, lists, []
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, tuple):
            status, code = fault
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self._answer(status, [("Content-Length", len(text))], b"" if self.command == "HEAD" else text)
        with closing(HTTPConnection("127.0.0.1", self.server.target_port)) as target:
            headers = {key: value for key, value in self.headers.items() if key != "Expect"}
            target.request(self.command, self.path, body, headers)
            response = target.getresponse()
            data = response.read()
        self.close_connection = fault is not None
        if callable(fault):
            fault()
        elif fault != "lose the reply":
            data = data[: len(data) // 2] if fault == "cut the body" else data
            self._answer(response.status, response.getheaders(), data)
        return None

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for key, value in headers:
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def faulty_relay(url):
    """Stands at its own `url` in front of a loopback server, and asks `fault(method, path)` about each request.

    That gives None, a status and an S3 error code to refuse with, "lose the reply", "cut the body", or a function
    to call before the reply is lost.
    """
    with _Server(("127.0.0.1", 0), _Relay) as server:
        server.target_port, server.fault = urlsplit(url).port, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

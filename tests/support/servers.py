"""Servers on the loopback address, for tests and benchmarks of remote files."""

import os
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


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

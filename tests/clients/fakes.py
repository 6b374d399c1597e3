"""A loopback HTTP server that sends scripted responses."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NO_RESPONSE = (None, None)  # the connection stays open until the server stops
MODELS_RESPONSE = (200, {"data": [{"id": "m"}]})


@dataclass
class RecordedRequest:
    path: str
    headers: Message
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(RecordedRequest(self.path, self.headers, request_body))
        status_code, body = self.server.responses.pop(0)
        if status_code is None:
            self.server.stop_event.wait()
            return
        self.send_response(status_code)
        self.send_header("Location", "/redirected")
        self.end_headers()
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        with suppress(ConnectionError):
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    do_POST = do_GET

    def log_message(self, *arguments):
        """The log would be mixed with the output of the command under test."""


@contextmanager
def start_fake_server():
    """Set `responses` to (status code, body) pairs, and read `requests`.

    A body is a dict, bytes, or an iterable of bytes.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.responses, server.requests = [], []
        server.stop_event = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.stop_event.set()
            server.shutdown()

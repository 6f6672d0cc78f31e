"""A system outside the project for contracts to act on: a server on loopback that notes every request to change it."""

import contextlib
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from projects import contract


class _Handler(BaseHTTPRequestHandler):
    """POST makes a thing and DELETE removes it, however often. GET says whether it is there."""

    def do_POST(self):
        self.server.log.append((self.command, self.path[1:], self.headers["Key"]))
        self._reply(200)

    do_DELETE = do_POST

    def do_GET(self):
        if self.path == "/":
            return self._reply(200, "".join(f"{method} {name}\n" for method, name, _ in self.server.log))
        changes = [method for method, name, _ in self.server.log if name == self.path[1:]]
        return self._reply(200 if changes[-1:] == ["POST"] else 404)

    def _reply(self, status, body=""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Outside(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.log = []
        self.host = f"127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def changes(self):
        """Asked over HTTP, so that it works from another process too."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{self.host}/") as reply:
            return reply.read().decode().splitlines()

    def curl(self, method, name):
        return f'curl -fsS -X {method} -H "Key: $MEA_IDEMPOTENCY_KEY" http://{self.host}/{name}'

    def check(self, name, **more):
        return {"run": self.curl("GET", name), "network": [self.host], **more}

    def contract(self, name, *, before=":", then=":", **more):
        more.setdefault("checks", [self.check(name)])
        return contract(name, f"{before}; {self.curl('POST', name)} && {then}", network=[self.host], **more)

"""HTTP servers of the tests' own, on loopback."""

import contextlib
import copy
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append(copy.copy(self))
        self.server.respond(self) if self.server.respond else super().do_GET()

    do_POST = do_CONNECT = do_GET

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(respond=None, folder=None, certificate=None):
    """Answers with `respond(request)`, or else from `folder`. The server has `port`, `host`, `url` and `seen`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.respond, server.seen, server.port = respond, [], server.server_address[1]
        server.handle_error = lambda *_: None
        server.host = f"127.0.0.1:{server.port}"
        server.url = f"{'https' if certificate else 'http'}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def certificate_in(folder):
    """Self-signed, for 127.0.0.1 and packages.test."""
    path = folder / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
    names = "subjectAltName=DNS:packages.test,IP:127.0.0.1"
    command = [*make.split(), names, "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(command, check=True, capture_output=True)
    return path

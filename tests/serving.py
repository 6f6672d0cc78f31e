"""`mea serve` in a process of its own on loopback, a client for it, and a browser."""

import contextlib
import json
import os
import shutil
import socket
import subprocess

import httpx

from commandline import MEA, PATIENCE

TOKEN = "a-made-up-token-for-tests"

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Service:
    def __init__(self, folder, *flags, token=TOKEN, port=None, **environ):
        self._command = [*MEA, "serve", *map(str, flags)]
        self._folder, self._environ = folder, os.environ | {"MEA_TOKEN": token} | environ
        # Bound but not listening, it lets the service listen there, and keeps the port from others during a restart.
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.port = self._claim.getsockname()[1] if port is None else port
        self.start()

    def start(self):
        """On the same port as before, if there was one."""
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(command, cwd=self._folder, env=self._environ, stdout=subprocess.PIPE, text=True)
        self.printed = self.process.stdout.readline().split()[-1]
        self.url = self.printed.partition("/#")[0].rstrip("/")
        self.port = httpx.URL(self.url).port
        self.link = f"{self.url}/#token={TOKEN}"
        self.client = self.connect()

    def connect(self):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Drivers outlive the service, so what a failed test left running is cancelled."""
        with contextlib.suppress(httpx.HTTPError, KeyError):
            for run in self.client.get("/api/runs", params={"status": "running", "limit": 1000}).json()["runs"]:
                self.client.post(f"/api/runs/{run['run_id']}/cancel")
        self.client.close()
        self.kill()
        self._claim.close()

    def get(self, path, code=200, **params):
        response = self.client.get(f"/api/{path}", params=params)
        assert response.status_code == code, response.text
        return response.json()

    def post(self, path, body=None, status=202, key=None):
        headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
        response = self.client.post(f"/api/{path}", content=json.dumps(body or {}), headers=headers)
        assert response.status_code == status, response.text
        return response.json()

    def submit(self, *contracts, guards=(), **settings):
        return self.post("runs", {"plan": {"contract": contracts, "guards": guards}, **settings})["run_id"]

    def finish(self, run):
        assert list(events(self.client, run))[-1]["event"] == "end"
        return self.get(f"runs/{run}")


def events(client, run, last=None):
    """Each server-sent event that has data, as a dict of its fields."""
    headers = {} if last is None else {"Last-Event-ID": str(last)}
    with client.stream("GET", f"/api/runs/{run}/events", headers=headers) as response:
        assert response.status_code == 200
        fields = {}
        for line in response.iter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            else:
                if "data" in fields:
                    yield fields | {"data": json.loads(fields["data"])}
                fields = {}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        yield browser
        browser.close()

"""Runs the command line as a user does: in a process of its own, on pipes or on a terminal."""

import contextlib
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios

MEA = [sys.executable, "-m", "mea.runtime.cli"]
PATIENCE = 120


def mea(project, *arguments, status=0, **settings):
    command = [*MEA, *map(str, arguments)]
    done = subprocess.run(command, cwd=project, capture_output=True, timeout=PATIENCE, **settings)
    done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert done.returncode == status, done.out + done.err
    assert "Traceback" not in done.err, done.err
    return done


def document(project, *arguments, **settings):
    return json.loads(mea(project, *arguments, "--json", **settings).stdout)


def plan_file(project, *contracts, **keys):
    """Beside the project, so that it is no part of the tree."""
    path = project.path.parent / "plan.json"
    path.write_text(json.dumps({"contract": contracts, **keys}))
    return path


class Terminal:
    """mea in the foreground of a pseudo-terminal."""

    def __init__(self, project, *arguments):
        self._keyboard, screen = pty.openpty()
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 30, 160, 0, 0))
        self.seen = b""
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])",
                *MEA,
                *map(str, arguments),
            ],
            cwd=project,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "160"},
            stdin=screen,
        )
        os.close(screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def _read(self):
        assert select.select([self._keyboard], [], [], PATIENCE)[0], self.seen
        with contextlib.suppress(OSError):
            self.seen += (data := os.read(self._keyboard, 65536))
            return data

    def until(self, *texts):
        for _ in range(PATIENCE * 20):
            if all(text.encode() in self.seen for text in texts):
                return
            assert self._read(), self.seen
        raise AssertionError(self.seen[-2000:])

    def type(self, keys):
        os.write(self._keyboard, keys)

    def finish(self):
        while self._read():
            pass
        return self.process.wait(PATIENCE)

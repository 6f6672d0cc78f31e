"""A real cluster on one machine, made with `mea node`. Use it only inside `isolated`.

The namespace that `isolated` gives is the head's, where the driver runs too. Each worker has its own network, processes
and state, and sees neither the project nor anyone else's state.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from projects import Folder, contract

MEA = [sys.executable, "-P", "-m", "mea.runtime.cli"]
HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
ENV = {"RAY_AUTH_TOKEN": "a-made-up-token-for-tests"}

# A job of many kinds of change, to compare placements with. Its last two contracts fail.
FILES = {
    "notes": "one\n\n\n\ntwo\n",
    "old/file": "old\n",
    "data/large": bytes(range(256)) * 30_000,
    "psutil.py": "raise SystemExit('a worker imported the project')\n",
}
CONTRACTS = [
    contract("top", "sed -i s/one/1/ notes", shared=["notes"], checks="grep 1 notes"),
    contract("bottom", "sed -i s/two/2/ notes", shared=["notes"], checks="grep 2 notes"),
    contract("move", "mv old new && ln -s file new/link && chmod +x new/file", ["old", "new"], "test -x new/link"),
    contract("double", "cat data/large data/large > data/double", ["data/double"], "test -s data/double"),
    contract("sum", "cksum data/double > sum", ["sum"], "cksum data/double | cmp - sum", needs=["double"]),
    contract("stray", "touch elsewhere", ["here"]),
    contract("false", "touch claim", ["claim"], "false"),
]


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


def running(processes, command):
    found = []
    for process in processes:
        try:
            if " ".join(process.cmdline()).startswith(command):
                found.append(process)
        except psutil.Error:
            continue
    return found


class Node:
    def __init__(self, command, folder, link=None, **options):
        self.folder, self.link, self._id = folder, link, None
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)

    @property
    def id(self):
        """Waits until it is up."""
        self._id = self._id or self.process.stdout.readline().split()[2]
        return self._id

    def running(self, command):
        return running(psutil.Process(self.process.pid).children(recursive=True), command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cut_off(self):
        sh(f"ip link set {self.link} nomaster")

    def let_return(self):
        """It joins again under a new id."""
        sh(f"ip link set {self.link} master bridge0")
        self._id = None

    def received(self):
        """Bytes, Ray's own talk included."""
        return psutil.net_io_counters(pernic=True)[self.link].bytes_sent


class Cluster:
    def __init__(self, folder):
        assert not subprocess.check_output(["ip", "route"]), "Ray must be started only in a private network namespace"
        self.folder, self.workers = Path(folder), []
        for name in ("head/ray", "workers"):
            (self.folder / name).mkdir(parents=True)
        # Ray's sockets need a short path.
        sh(f"mount --bind '{self.folder}/head/ray' /mnt")
        sh(f"ip link add bridge0 address 02:00:00:00:00:01 type bridge; ip addr add {HEAD}/24 dev bridge0")
        sh("ip link set bridge0 up")
        os.environ.update(ENV, MEA_HOME=str(self.folder / "head/state"), TMPDIR="/mnt")
        self.start_head()

    def start_head(self):
        self.head = Node(self._on_head("node", "--ip", HEAD, "--cpus", "0"), self.folder / "head")

    def _on_head(self, *arguments):
        hide = f"mount -t tmpfs none '{self.folder}/workers' && exec \"$@\""
        return ["unshare", "-m", "sh", "-c", hide, "sh", *MEA, *map(str, arguments)]

    def add(self, *flags, setup=":", env=()):
        """`setup` is a script that it runs first, with the head's files already hidden."""
        number = len(self.workers) + 2
        (own := self.folder / f"workers/{number}").mkdir()
        script = f"""
            echo; read _
            ip link set lo up; ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up
            mount --bind '{own}' /mnt
            mount -t tmpfs none '{self.folder}/workers'; mount -t tmpfs none '{self.folder}/head'
            {setup}
            {shlex.join([*MEA, "node", "--join", ADDRESS, "--cpus", "2", *flags])}
        """
        apart = ["unshare", "-n", "-m", "-p", "-f", "--kill-child", "--mount-proc", "sh", "-ec", script]
        node = Node(apart, own, f"wire{number}", env=os.environ | {"MEA_HOME": "/mnt/state"} | dict(env), cwd="/")
        node.process.stdout.readline()
        sh(f"ip link add {node.link} master bridge0 up type veth peer name eth0 netns {node.process.pid}")
        print(file=node.process.stdin, flush=True)
        self.workers.append(node)
        return node

    def project(self, name, files=()):
        return Folder(self.folder / "head/projects" / name).write(dict(files))

    def plan(self, *contracts, **keys):
        (path := self.folder / f"head/plan-{os.urandom(4).hex()}.json").write_text(
            json.dumps({"contract": contracts, **keys})
        )
        return path

    def start(self, project, *arguments, **env):
        """The command line, on the head."""
        pipes = {"stdout": subprocess.PIPE, "stderr": open(self.folder / "head/said", "w")}  # noqa: SIM115
        return subprocess.Popen(self._on_head(*arguments, "--json"), cwd=project, env=os.environ | env, **pipes)

    def finish(self, driver, status=0):
        output = driver.communicate(timeout=900)[0]
        assert driver.returncode == status and "Traceback" not in self.said(), (driver.returncode, self.said(), output)
        return json.loads(output)

    def said(self):
        return (self.folder / "head/said").read_text()

    def run(self, project, plan, *flags, status=0, **env):
        return self.finish(self.start(project, "run", plan, "--ray", ADDRESS, "--accept-grants", *flags, **env), status)

"""What mea's less travelled paths take. Times are of the whole command, on 5,000 files unless a row says otherwise."""

import itertools
import shutil
import statistics
import sys
import sysconfig
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from bench import main, row
from containers import private_engine
from harness import mea

import isolated
from serving import Service


def timed(rounds, work):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(rounds))


def interfaces(bench):
    with bench(5000) as one:
        for count in (1, 100):
            work = one.edits(count)
            row(f"{count} edits from the command line", f"{one.run(work):.2f} s")
            call = f"from mea.runtime import run; run({str(one.plan(work))!r}, jobs=2, apply=False)"
            row("the same from Python", f"{one.median([sys.executable, '-c', call]):.2f} s")
            with Service(one.root, **one.env) as service:

                def over_http(work=work):
                    assert service.finish(service.submit(*work, jobs=2, apply=False))["status"] == "completed"

                row("the same over HTTP, from the request to the report", f"{timed(one.rounds, over_http):.2f} s")


def places(bench):
    with bench(5000) as one:
        work = one.edits(100)
        row("100 edits on warm copies", f"{one.run(work, '--snapshots', 'copy'):.2f} s")

        def on_ray():
            command = mea("run", one.plan(work), "-j", 2, "--no-apply", "--ray", "local")
            done = isolated.run(command, one.folder, env={"MEA_HOME": one.env["MEA_HOME"]}, cwd=one.root)
            assert done.returncode == 0, done.stderr

        row("the same with `--ray local`, which starts and stops Ray", f"{timed(one.rounds, on_ray):.1f} s")
        image, host = private_engine()
        one.env["DOCKER_HOST"] = host
        row("the same in Docker", f"{one.run(work, '--sandbox', 'docker', '--image', image):.2f} s")


def shapes(bench):
    with bench(5000) as one:
        work = one.edits(100)
        chain = [work[0], *(this | {"needs": [last["id"]]} for last, this in itertools.pairwise(work))]
        row("100 edits as a chain", f"{one.run(chain):.2f} s")
        row('the same with `writes = ["**"]`, so one at a time', f"{one.run(one.edits(100, writes=['**'])):.2f} s")
        folders = [this | {"writes": [this["id"].rpartition("/")[0]]} for this in work]
        row("100 edits that may each write a folder of 100 files", f"{one.run(folders):.2f} s")
    with bench(5000, 5000) as one:
        row("100 edits, with all files in one folder", f"{one.run(one.edits(100)):.2f} s")


def volume(bench):
    with bench(5000) as one:
        everything = {"id": "all", "run": "sed -i s/old/new/ src/*/*", "writes": ["src"], "checks": "true"}
        row("one contract that changes every file", f"{one.run([everything]):.2f} s")
        row("`mea apply` of that; `mea undo`", f"{one.once(mea('apply')):.2f} s; {one.once(mea('undo')):.2f} s")
        make = "head -c 1G /dev/zero > big"
        alone = one.once(["sh", "-c", f"{make} && rm big"])
        seconds = one.run([{"id": "big", "run": make, "writes": ["big"], "checks": "test -s big"}], rounds=1)
        row("one contract that writes 1 GB; its command alone", f"{seconds:.1f} s, in {one.peak:.0f} MB; {alone:.1f} s")
        row("`mea apply` of that; `mea undo`", f"{one.once(mea('apply')):.1f} s; {one.once(mea('undo')):.1f} s")
        make = "(echo {item}; head -c 20M /dev/zero) > {item}.out"
        shards = {"id": "s", "each": list(map(str, range(40))), "run": make, "writes": ["{item}.out"], "checks": "true"}
        row("40 contracts that write 20 MB each", f"{one.run([shards], rounds=1):.1f} s")


def dependencies(bench):
    with bench(5000) as one:
        for n in range(100_000):
            (package := one.root / f"node_modules/p{n // 100}").mkdir(parents=True, exist_ok=True)
            (package / f"{n}.js").touch()
        row("100 edits beside a `node_modules` of 100,000 files", f"{one.run(one.edits(100)):.2f} s")
        row("10 of those on warm copies", f"{one.run(one.edits(10), '--snapshots', 'copy', rounds=1):.1f} s")


def real_tree(bench):
    """This Python's standard library, with its tests."""
    with bench(1) as one:
        left_out = shutil.ignore_patterns("__pycache__", "site-packages", "config-*", "lib-dynload")
        shutil.copytree(sysconfig.get_path("stdlib"), one.root / "lib", ignore=left_out)
        sizes = [path.stat().st_size for path in (one.root / "lib").rglob("*") if path.is_file()]
        check = "python3 -S -c 'import ast, sys; ast.parse(open(sys.argv[1], \"rb\").read())' {item}"
        work = {"id": "e", "each": "lib/*.py", "run": "echo >> {item}", "writes": ["{item}"], "checks": [check]}
        command = mea("run", one.plan([work]), "-j", 2, "--limit", 100, "--no-apply")
        first, later = one.once(command), one.median(command)
        size = f"{len(sizes):,} files, {sum(sizes) >> 20} MB"
        row(f"100 edits, each parsed, on a real tree ({size}): first run; later", f"{first:.2f} s; {later:.2f} s")


if __name__ == "__main__":
    main(__doc__, interfaces, places, shapes, volume, dependencies, real_tree)

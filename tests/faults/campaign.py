"""Injects faults into real runs, recovers as a user would, and prints a table of what came of it.

    python tests/faults/campaign.py --faults 500 --seed 1

It runs itself in private namespaces, where it can mount small disks and see every process that is left.
"""

# ruff: noqa: E402
import argparse
import contextlib
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1])]

import psutil
from injuries import KINDS
from trial import COLUMNS, Trial, rehearse

import isolated
from outside import Outside


def campaign(faults, seed):
    """For each kind of fault, the count of each column."""
    table = {kind.name: Counter() for kind in KINDS}
    outside = Outside()
    if not (server := os.fork()):
        outside.serve_forever()
    with tempfile.TemporaryDirectory() as scratch:
        ours = set(psutil.pids())
        norm = rehearse(Path(scratch, "rehearsal"), outside, ours)
        turns = [kind for turn in range(max(kind.weight for kind in KINDS)) for kind in KINDS if turn < kind.weight]
        number = 0
        while sum(row["faults"] for row in table.values()) < faults and number < 2 * faults:
            kind, number = turns[number % len(turns)], number + 1
            row = table[kind.name]
            with contextlib.closing(
                Trial(Path(scratch, str(number)), outside, ours, small_disk=kind.small_disk)
            ) as trial:
                found = trial.suffer(kind(random.Random(f"{seed}/{number}"), norm, row["tried"]), norm)
            row.update(found, tried=1)
            if found["faults"] and (
                not found["detected"] or not found["recovered"] or any(found[c] for c in COLUMNS[3:])
            ):
                print(f"trial {number}, {kind.name}: {dict(found)} {trial.notes}", file=sys.stderr)
    os.kill(server, 9)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.inside:
        print(json.dumps(campaign(settings.faults, settings.seed)))
        return 0
    began = time.monotonic()
    table, errors = run(settings.faults, settings.seed)
    total = sum(map(Counter, table.values()), Counter())
    print(errors, f"| fault | {' | '.join(COLUMNS)} |", "|---|" + "--:|" * len(COLUMNS), sep="\n")
    for name, row in (*table.items(), ("all", total)):
        print(f"| {name} | {' | '.join(str(row.get(column, 0)) for column in COLUMNS)} |")
    print(f"\nSeed {settings.seed}, {time.monotonic() - began:.0f} s.")
    return not is_clean(total)


def run(faults, seed):
    with tempfile.TemporaryDirectory() as home:
        done = isolated.run(
            [sys.executable, __file__, "--inside", "--faults", faults, "--seed", seed], home, timeout=faults * 20
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def is_clean(total):
    return total["faults"] == total["detected"] == total["recovered"] and not any(
        total[column] for column in COLUMNS[3:]
    )


if __name__ == "__main__":
    sys.exit(main())

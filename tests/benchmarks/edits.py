"""One-line edits, each with a grep check, on projects of several sizes."""

import json
from pathlib import Path

from harness import Case, Contender, mea

SCRIPT = Path(__file__).with_name("edits.sh")
FILES_A_FOLDER = 100


def cases(settings, folder):
    return [case(size, settings.edits, settings.jobs, folder) for size in settings.files]


def case(size, edits, jobs, folder):
    filler = "".join(f"setting_{line} = {line}\n" for line in range(40))
    before = {f"src/p{n // FILES_A_FOLDER}/m{n}.py": f"# module {n}\nstate = 'old'\n{filler}" for n in range(size)}
    # Spread over the whole project, which is the harder case for a tool that works folder by folder.
    targets = list(before)[:: max(1, size // edits)][:edits]
    after = before | {path: before[path].replace("old", "new") for path in targets}
    contracts = [
        {"id": path, "run": f"sed -i s/old/new/ {path}", "writes": [path], "checks": [f"grep -q new {path}"]}
        for path in targets
    ]
    plan, listing = folder / f"edits-{size}.json", folder / f"edits-{size}.txt"
    plan.write_text(json.dumps({"contract": contracts}))
    listing.write_text("".join(f"{path}\n" for path in targets))
    script = ["bash", str(SCRIPT), str(listing), str(jobs)]
    contenders = [
        Contender("mea run", mea("run", plan, "-j", jobs)),
        Contender("script: worktree, bubblewrap twice, git merge", [*script, "worktree"]),
        Contender("floor: bubblewrap twice", [*script, "floor"], does_the_job=False),
    ]
    return Case(f"{len(targets):,} edits, {size:,} files", before, after, contenders)

"""Claude Code and Codex at once on an npm workspace, as an ordinary user. Only the model is scripted."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import isolated
from projects import Folder
from registry import mirror
from scripted import KEY, Model
from tasks import DONE, Team, execute, order, requirement
from users import run_mea
from webserver import serving

pytestmark = pytest.mark.registry

PACKAGES = ("core", "text", "app")
SETTINGS = """
guards = [{ run = "npx tsc -b && npx vitest run", scratch = true }]

[agents]
agent = "codex"
executor.agent = "claude_code"

[defaults]
network = ["%(host)s"]

[setup]
run = "npm ci"
inputs = ["package.json", "package-lock.json", ".npmrc"]
outputs = ["node_modules"]
network = ["%(host)s"]
"""
TEST = """import { expect, test } from "vitest";
import { four } from "../src/index.js";
test("four", () => expect(four).toBe(4));
"""


def workspace(folder, registry):
    project = Folder(folder)
    options = {"composite": True, "strict": True, "module": "nodenext", "rootDir": "src", "outDir": "dist"}
    tables = {
        "package.json": {"name": "shop", "private": True, "workspaces": ["packages/*"]},
        "tsconfig.json": {"files": [], "references": [{"path": f"packages/{name}"} for name in PACKAGES]},
    }
    for name in PACKAGES:
        uses = [] if name == "core" else ["core"]
        package = {"name": f"@shop/{name}", "version": "1.0.0", "type": "module", "exports": "./dist/index.js"}
        tables[f"packages/{name}/package.json"] = package | {"dependencies": {f"@shop/{one}": "*" for one in uses}}
        references = [{"path": f"../{one}"} for one in uses]
        config = {"compilerOptions": options, "include": ["src"], "references": references}
        tables[f"packages/{name}/tsconfig.json"] = config
        source = 'export { four } from "@shop/core";\n' if uses else "export const four = 4;\n"
        project.write({f"packages/{name}/src/index.ts": source, f"packages/{name}/test/four.test.ts": TEST})
    project.write({path: json.dumps(table) for path, table in tables.items()})
    project.write({".gitignore": "node_modules\ndist\n*.tsbuildinfo\n"})
    project.write({".npmrc": f"registry={registry.url}/npm\naudit=false\nupdate-notifier=false\n"})
    subprocess.run(["npm", "install", "-D", "typescript", "vitest", "@types/node"], cwd=project, check=True)
    return project.commit()


def orders():
    def adding(name, package, dependencies, code):
        command = f"npm install {dependencies} -w @shop/{package} && echo '{code}' >> packages/{package}/src/index.ts"
        return order(name, command, f"packages/{package}", "npx tsc -b", "work", shared=["package-lock.json"])

    triple = "echo 'export const triple = (n: number) => 3 * n;' >> packages/core/src/index.ts && npx tsc -b"
    built = "$ cp -a . /tmp/copy && cd /tmp/copy && npx tsc -b && grep triple packages/core/dist/index.js"
    return [
        order("triple", triple, "packages/core", "npx vitest run packages/core", "work", criteria=[built]),
        adding("hour", "text", "ms @types/ms", 'import ms from "ms"; export const hour = ms("1h");'),
        adding("red", "app", "picocolors", 'import c from "picocolors"; export const red = c.red("x");'),
        order("stray", "touch NOTES; echo >> node_modules/@shop/core/src/index.ts", "NOTES", "true", "work"),
    ]


def as_toml(one):
    table = {key: json.dumps(value) for key, value in one.items() if key != "serves"}
    if one["checks"] == ["npx tsc -b"]:
        table["checks"] = '[{ run = "npx tsc -b", scratch = true }]'
    if one["id"] == "hour":
        table["agent"] = '"codex"'
    return "[[contract]]\n" + "".join(f"{key} = {value}\n" for key, value in table.items())


def job(folder, served, kind):
    team = Team([execute(*orders(), requirements=[requirement("work")]), DONE | {"drop": ["stray"]}])
    with serving(folder=served) as registry, Model(team) as model:
        for listing in Path(served, "npm").rglob("*"):
            if listing.is_file():
                listing.write_text(listing.read_text().replace("<url>", registry.url))
        project = workspace(Path(folder, "shop"), registry)
        contracts = "".join(map(as_toml, orders())) if kind == "plan" else ""
        project.write({"mea.toml": SETTINGS % {"host": registry.host} + contracts})
        env = {f"{provider}_API_KEY": KEY for provider in ("ANTHROPIC", "OPENAI")}
        env |= {f"{provider}_BASE_URL": model.url for provider in ("ANTHROPIC", "OPENAI")}
        what = ["mea.toml"] if kind == "plan" else ["--task", "Add triple, hour and red."]
        done = run_mea("run", *what, "--accept-grants", "--json", folder=folder, cwd=project, env=env, timeout=500)
        assert done.returncode == (kind == "plan"), done.stderr
        reasons = {one["id"]: one["reason"] for one in json.loads(done.stdout)["contracts"]}
        assert "packages/core/src/index.ts, outside its write set" in reasons.pop("stray")
        assert reasons == dict.fromkeys(("triple", "hour", "red")), done.stderr
        assert {talk.wire for talk in model.talks} == {"anthropic", "responses"} and model.keys == {KEY}
        assert not (project / "node_modules/ms").exists() and not (project / "NOTES").exists()
        subprocess.run("npm ci && npx tsc -b && npx vitest run", shell=True, cwd=project, check=True)
    assert "hour" in project.read("packages/text/dist/index.js") and "red" in project.read("packages/app/dist/index.js")


@pytest.mark.parametrize("kind", ["plan", "task"])
def test_agents_add_dependencies_to_a_workspace(tmp_path, kind):
    if not all(map(shutil.which, ("claude", "codex", "npm"))):
        pytest.skip('needs Claude Code, Codex and npm: export PATH="$(.ci/agents):$PATH"')
    mirror(tmp_path / "served", "<url>", "typescript", "vitest", "@types/node", "ms", "@types/ms", "picocolors")
    os.mkdir(tmp_path / "user")
    isolated.call(job, tmp_path / "home", tmp_path / "user", tmp_path / "served", kind, timeout=600)

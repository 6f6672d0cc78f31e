"""Plans past each limit are refused, and awkward ones inside them are handled, with little time and memory."""

import json
import resource

import pytest

from commandline import mea
from projects import contract

CPU_SECONDS, MEMORY = 60, 2 * 2**30


def _capped():
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))


def capped(project, command, plan, status):
    """`plan` is the text of a TOML file, the bytes of a JSON file, or a plan's tables."""
    path = project / ("../plan.toml" if isinstance(plan, str) else "../plan.json")
    text = json.dumps(plan) if isinstance(plan, dict) else plan
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return mea(project, command, path, status=status, preexec_fn=_capped)


def numbered(count, form="{}"):
    return [form.format(number) for number in range(count)]


def one(run="true", **keys):
    return {"contract": contract("a", run, **keys)}


def chain(length, last_needs):
    contracts = [{"id": f"c{n}", "needs": f"c{n + 1}"} for n in range(length)]
    contracts[-1]["needs"] = last_needs
    return many(contracts)


def many(contracts, **defaults):
    return {"defaults": {"run": "true", "checks": "true", **defaults}, "contract": contracts}


REFUSED = {
    "file": (lambda: " " * (64 * 2**20 + 1), "limit of 64 MiB"),
    "contracts": (lambda: {"contract": [{}] * 200_001}, "limit of 200,000"),
    "listed items": (lambda: one(each=numbered(1_000_000)), "limit of 200,000 contracts"),
    "matched items": (lambda: many([{"id": n} for n in range(2001)], each="f*"), "limit of 200,000 contracts"),
    "pattern": (lambda: one(writes="a" * 4097), "limit of 4,096"),
    "filled pattern": (lambda: one(each=["a" * 2049], writes="{item}{item}"), "limit of 4,096"),
    "command": (lambda: one("x" * 100_001), "limit of 100,000"),
    "filled command": (lambda: one("{item} " * 14_000, each=["x" * 8192]), "limit of"),
    "filled variable": (lambda: one(each=["x" * 8192], env={"V": "{item}" * 13}), "limit of 100,000"),
    "item": (lambda: one(each=["x" * 8193]), "limit of 8,192"),
    "goal": (lambda: one(None, goal="x" * 1_000_001), "limit of 1,000,000"),
    "long command for many items": (lambda: one("x" * 99_000 + " {item}", each=numbered(100_000)), "written out"),
    "long items in many places": (
        lambda: one(each=numbered(1000, "{}" + "x" * 8000), env=dict.fromkeys(numbered(1000, "V{}"), "{item}")),
        "written out",
    ),
    "many paths for many items": (
        lambda: one(each=numbered(20_000), writes=numbered(20_000, "{{item}}/{}")),
        "written out",
    ),
    "many default paths": (lambda: many([{"id": n} for n in range(20_000)], writes=numbered(20_000)), "written out"),
    "many needs of many items": (
        lambda: many(
            [
                {"id": "all", "each": numbered(30_000)},
                {"id": 0},
                *({"id": n + 1, "needs": ["all", n]} for n in range(30_000)),
            ]
        ),
        "written out",
    ),
    "nested JSON lists": (lambda: b"[" * 1_000_000, "nested too deeply"),
    "nested JSON tables": (lambda: b'{"contract":' * 1_000_000, "nested too deeply"),
    "nested value": (lambda: b'{"contract": {"id": "a", "memory": %s}}' % (b"[" * 900 + b"]" * 900), "expected a size"),
    "nested TOML lists": (lambda: "guards = " + "[" * 1_000_000, "nested too deeply"),
    "nested TOML tables": (lambda: "setup = " + "{a = " * 1_000_000, "nested too deeply"),
    "dotted TOML key": (lambda: "a" + ".a" * 1_000_000 + " = 1", "nested too deeply"),
    "dotted TOML header": (lambda: "[a" + ' . "a"' * 1_000_000 + "]", "nested too deeply"),
    "tiny TOML tables": (lambda: "".join(numbered(500_000, "[a{}" + ".a" * 30 + "]\n")), "limit of 2,000,000 tables"),
    "long number": (lambda: b'{"contract": {"id": %s}}' % (b"1" * 1_000_000), "not valid JSON"),
    "long cycle": (lambda: chain(20_000, "c0"), "a cycle"),
    "many typos": (lambda: many([{"id": n, f"write{n}": "a"} for n in range(10_000)]), "did you mean 'writes'"),
    "many wrong checks": (lambda: one(checks=[1] * 3_000_000), "expected a table"),
}
ACCEPTED = {
    "many items": (lambda: one("echo {item}", writes="out/{item}", each=numbered(50_000)), 50_000),
    "long chain": (lambda: chain(20_000, None), 20_000),
    "items that need items": (
        lambda: many([{"id": "a", "each": numbered(10_000)}, {"id": "b", "each": numbered(10_000), "needs": "a"}]),
        20_000,
    ),
    "items that all conflict": (lambda: one(writes="**", each=numbered(10_000)), 10_000),
    "wild items": (lambda: one(writes="*{item}*", each=numbered(5_000)), 5_000),
    "stars": (lambda: one(each="f*", exclude=["*a" * 2047 + "b", "*" + "?" * 4000 + "b*"], writes="*a" * 2048), 101),
    "double stars": (lambda: one(each="f*", exclude="**/a/" * 819 + "b", writes="**/a/" * 819 + "b"), 101),
    "deep paths": (
        lambda: many([{"id": n, "writes": "a/" * 2047 + "a", "reads": "*/" * 2047 + "*"} for n in range(2)]),
        2,
    ),
    "braces": (lambda: one(writes=["{" * 4096, "{" + "," * 4095, "{," * 2048]), 1),
    "many patterns": (lambda: one(writes=numbered(5_000, "*{}*")) | {"protect": numbered(5_000, "*x{}*")}, 1),
    "many outputs": (lambda: one() | {"setup": {"run": "true", "outputs": numbered(50_000)}}, 1),
    "quotes": (lambda: one("'" * 50_000 + "{item}" * 1000, each=["a"]), 1),
    "brackets in TOML text": (
        lambda: "".join(
            f"[[contract]] # {'[' * 90_000}\nid = {n}\nchecks = 'true'\nrun = {quote}: {'.' * 90_000}{quote}\n"
            for n, quote in enumerate(["'", '"', "'" * 3, '"' * 3] * 25)
        ),
        100,
    ),
    "here-documents": (lambda: one("cat <<a " * 12_000 + "\n{item}", each=["a"]), 1),
}


@pytest.fixture
def files(project):
    return project.write(dict.fromkeys([*numbered(100, "f{}"), "f" + "a" * 250, "a/" * 100 + "a"], ""))


@pytest.mark.parametrize("name", REFUSED)
def test_a_run_is_refused(files, name):
    plan, message = REFUSED[name]
    error = capped(files, "run", plan(), 2).err
    assert message in error and len(error) < 3000


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_plan_is_accepted(files, name):
    plan, contracts = ACCEPTED[name]
    assert f"The plan is valid: {contracts:,} contract" in capped(files, "plan", plan(), 0).out


@pytest.mark.parametrize("name", ["stars", "double stars", "deep paths"])
def test_awkward_patterns_also_run(files, name):
    assert " completed: " in capped(files, "run", ACCEPTED[name][0](), 0).out

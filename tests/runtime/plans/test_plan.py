import json
import os

import pytest

from mea.runtime.errors import MeaError
from mea.runtime.plans import models
from mea.runtime.plans.file import MAX_FILE_BYTES, load_plan, parse_plan
from mea.runtime.plans.models import Check, Contract, Guard, Plan

SAMPLE = """
guards = ["make test", { run = "make all", when = "end" }]
protect = "tests/*"

[setup]
run = "npm ci"
inputs = "./package.json"
outputs = "node_modules"

[defaults]
timeout = 600
checks = "true"

[[contract]]
id = "schema"
run = '''
echo é
'''
writes = 'src\\schema\\'
memory = "1.5G"
env = { DEBUG = 1 }
mounts = "~/data"
timeout = 1800

[[contract]]
id = "quotes"
goal = "Fix it."
needs = "schema"
each = ["a", 2]
checks = { run = "make", once = true }
"""


def one(**keys):
    return {"contract": [{"id": "a", "run": "true", "checks": "true", **keys}]}


def test_a_loosely_typed_plan_from_windows(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_bytes(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"))
    plan = load_plan(path)
    schema, quotes = plan.contracts
    assert plan.guards == (Guard(run="make test"), Guard(run="make all", when="end"))
    assert (plan.protect, plan.setup.inputs) == (("tests/*/**",), ("package.json",))
    assert (schema.run, schema.writes, schema.checks) == ("echo é\n", ("src/schema",), (Check(run="true"),))
    assert (schema.memory, schema.env, schema.mounts) == (3 * 2**29, {"DEBUG": "1"}, (os.path.expanduser("~/data"),))
    assert (quotes.needs, quotes.each, quotes.checks) == (("schema",), ("a", "2"), (Check(run="make", once=True),))
    assert [(contract.timeout, contract.tries) for contract in plan.contracts] == [(1800, 1), (600, 3)]

    dumped = plan.model_dump(mode="json", exclude_defaults=True)
    assert Plan.model_validate(dumped) == Plan.model_validate(plan.model_dump()) == plan
    (tmp_path / "plan.JSON").write_text(json.dumps(dumped), encoding="utf-8-sig")
    assert load_plan(tmp_path / "plan.JSON") == plan


@pytest.mark.parametrize("key", ["contract", "contracts"])
def test_defaults_reach_contracts_built_in_python(key):
    contracts = [Contract(id="a"), Contract(id="b", goal="Do it.", checks=[Check(run="own")], writes="x")]
    a, b = Plan(defaults={"run": "make", "checks": ["true"], "needs": "a"}, **{key: contracts}).contracts
    assert (a.run, a.checks[0].run, a.needs) == ("make", "true", ())
    assert (b.run, b.checks[0].run, b.needs, b.writes) == (None, "own", ("a",), ("x",))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (one(write="x"), "contract 'a': unknown key 'write'; did you mean 'writes'?"),
        (one(depends_on="x"), "did you mean 'needs'?"),
        (one(guards="x"), "move it to the top of the file"),
        (one(checks=[{"run": "x", "timout": 1}]), "contract 'a', check 1: unknown key 'timout'; did you mean"),
        (one(checks=[5]), "contract 'a', check 1: expected a table, not 5"),
        (one(checks=[]), "contract 'a': it has no checks"),
        (one(run=None), "contract 'a': it has nothing to do"),
        (one(goal="x"), "both 'run' and 'goal'"),
        (one(id=None), "contract 1, key 'id': it is missing"),
        (one(needs="a"), "key 'needs': a cycle: 'a' needs 'a'"),
        (one(needs="A"), "key 'needs': unknown id 'A'; did you mean 'a'?"),
        (one(writes="../x"), "contract 'a', key 'writes': '../x' may lead outside the project"),
        (one(reads="/etc"), "key 'reads': '/etc' is outside the project"),
        (one(shared="./.git/config"), "key 'shared': './.git/config' is inside .git"),
        (one(writes="{item}"), "only with 'each'"),
        (one(exclude="x"), "key 'exclude'"),
        (one(each=[]), "the list is empty"),
        (one(run="a\0"), "key 'run': 'a\\x00' holds a NUL byte"),
        (one(checks="test -f\xa0x"), "'test -f\\xa0x' holds a no-break space"),
        (one() | {"guards": "make\xa0test"}, "guard 1: 'make\\xa0test' holds a no-break space"),
        (one(timeout="1h30"), "a length of time"),
        (one(run="\ud800"), "not valid Unicode"),
        (one(run="x" * 100_001), "over the limit of 100,000"),
        (one(run=["a", "b"]), "expected text in quotes, not a list"),
        (one(timeout=float("nan")), "key 'timeout': expected a plain number"),
        (one(attempts=1.5), "whole number"),
        (one(memory=512), "means 512 bytes"),
        (one(network=True), "expected host names"),
        (one(hermetic="maybe"), "expected true or false"),
        (one(env={"A=B": "c"}), "not a variable's name"),
        (one(env={"V": 3.10}), "'V': put 3.1 in quotes"),
        (one(writes="tests/a/*.py") | {"protect": "tests/*"}, "'protect' forbids all of 'tests/a/*.py'"),
        (one(writes="a/conftest.py") | {"protect": "**/conftest.py"}, "'protect' forbids all"),
        (one() | {"guards": [{"run": "x", "when": "never"}]}, "guard 1, key 'when': expected 'always' or 'end'"),
        (one() | {"defaults": {"timeout": -1}}, "[defaults], key 'timeout'"),
        (one() | {"defaults": {"id": "x"}}, "'id' can't have a default"),
        (one() | {"contracts": []}, "both 'contract' and 'contracts'"),
        ({"contract": one()["contract"] * 2}, "duplicate id, used by contracts 1 and 2"),
        ({"contract": [{}] * (models.MAX_CONTRACTS + 1)}, "over the limit"),
        ({}, "no contracts"),
        ([], "a plan is a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_place_and_the_cause(data, message):
    with pytest.raises(MeaError, match=r"^plan\.toml: ") as error:
        parse_plan(data, "plan.toml")
    assert message in str(error.value)


@pytest.mark.parametrize("timeout", [5400, "5400", " 90m ", "1h 30min", "1.5 Hours"])
def test_a_length_of_time_may_have_units(timeout):
    assert parse_plan(one(timeout=timeout)).contracts[0].timeout == 5400


def test_a_quoted_no_break_space_is_text():
    assert parse_plan(one(run="sed -i 's/\xa0/ /' a")).contracts[0].run == "sed -i 's/\xa0/ /' a"


def test_a_write_set_may_hold_protected_paths():
    assert parse_plan(one(writes=".") | {"protect": "tests"}, "plan").contracts[0].writes == ("**",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.json",
            b'{"contract": {"id": "a", "run": "x", "run": "y"}}',
            "key 'run' in the entry with id 'a'",
        ),
        ("p.json", b"[" * 200_000, "nested too deeply"),
        ("p.json", b'{\n"a": }', "not valid JSON: .* line 2"),
        ("p.toml", b'protect = "src\\lib"', "single quotes"),
        ("p.toml", b"\n# caf\xe9", "line 2 is not UTF-8"),
        ("p.toml", b"\nprotect =\xc2\xa0'a'", r"the line reads .protect =\\xa0"),
        ("p.yaml", b"", "not YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MeaError, match=message):
        load_plan(tmp_path / name)


def test_a_missing_or_huge_file(tmp_path):
    path = tmp_path / "plan.toml"
    with pytest.raises(MeaError, match="can't read the plan"):
        load_plan(path)
    path.touch()
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(MeaError, match="over the limit"):
        load_plan(path)

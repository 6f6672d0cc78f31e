import pytest

from mea.runtime.errors import MeaError
from mea.runtime.plans.expand import expand
from mea.runtime.plans.models import Contract, Plan
from mea.runtime.plans.outline import outline
from mea.scheduler.paths import PathSet

TREE = ["odd/*{dir}\\ ", "odd/...py", "src/a b.py", "src/b.py", "src/old/c.py", "top.py"]


def items_of(*contracts, limit=None, **keys):
    plan = Plan(defaults={"run": "true", "checks": "true"}, contracts=contracts, **keys)
    return expand(plan, lambda paths: filter(paths.covers, TREE), limit)


def test_placeholders_are_filled():
    written = {"id": "f", "each": "src/*.py", "run": "fmt {item}", "checks": "ok {dir}", "env": {"N": "{stem}"}}
    first, _ = items_of(written | {"writes": ["{item}", "{dir}/{stem}.pyi"], "criteria": "{item} is tidy"})
    contract = first.contract
    assert (contract.id, first.group, first.item, contract.each) == ("f:src/a b.py", "f", "src/a b.py", None)
    assert (contract.run, contract.checks[0].run, contract.env) == ("fmt 'src/a b.py'", "ok src", {"N": "a b"})
    assert (contract.writes, contract.criteria) == (("src/a b.py", "src/a b.pyi"), ("src/a b.py is tidy",))


def test_an_odd_name_never_widens_a_write_set_and_survives_a_dump():
    for item in items_of({"id": "f", "each": "odd", "writes": ["{item}", "out/{stem}"]}):
        assert list(filter(PathSet(item.contract.writes).covers, [*TREE, "out/x"])) == [item.item]
        assert Contract.model_validate(item.contract.model_dump(mode="json")) == item.contract


@pytest.mark.parametrize(
    ("keys", "limit", "expected"),
    [
        ({"each": "src/*"}, None, ["src/a b.py", "src/b.py"]),
        ({"each": "src", "exclude": "src/o*"}, None, ["src/a b.py", "src/b.py"]),
        ({"each": "src", "exclude": "**/a*"}, 1, ["src/b.py"]),
        ({"each": ["linux", "*.py", "top.py", "2*3"]}, None, ["linux", "top.py", "2*3"]),
    ],
)
def test_which_items(keys, limit, expected):
    assert [item.item for item in items_of({"id": "f", **keys}, limit=limit)] == expected


def test_a_need_stands_for_all_items_in_one_shared_tuple():
    *_, x, y = items_of({"id": "f", "each": ["1", "2"]}, {"id": "g", "each": ["x", "y"], "needs": "f"})
    assert x.contract.needs == ("f:1", "f:2")
    assert x.contract.needs is y.contract.needs


@pytest.mark.parametrize(
    ("contracts", "message"),
    [
        ([{"id": "f", "each": "*.rs"}], r"contract 'f', key 'each': '\*.rs' matches no file"),
        ([{"id": "f", "each": "src", "exclude": "src"}], "takes out every item"),
        ([{"id": "f", "each": ["../x"], "writes": "{item}"}], "contract 'f:../x', key 'writes': .* outside"),
        ([{"id": "f", "each": [" .txt"], "locks": "{stem}"}], "key 'locks': it is empty"),
        ([{"id": "f", "each": [".git"], "writes": "{item}"}], "inside .git"),
        ([{"id": "f", "each": "*.py", "writes": "{item}"}], "'protect' forbids all of 'top.py'.*'exclude'"),
        ([{"id": "f", "each": ["x"]}, {"id": "f:x"}], "has this id too"),
    ],
)
def test_errors(contracts, message):
    with pytest.raises(MeaError, match=message):
        items_of(*contracts, protect="top.py")


def test_outline():
    shape = outline(
        items_of(
            {"id": "last", "needs": "docs"},
            {"id": "f", "each": "src/*.py", "writes": "{item}"},
            {"id": "seed", "locks": "db"},
            {"id": "docs", "reads": "src/b.py", "locks": "db"},
        )
    )
    assert shape.order == ("f:src/a b.py", "f:src/b.py", "seed", "docs", "last")
    assert [(wait.kind, wait.reason) for step in shape.contracts for wait in step.waits] == [
        ("conflict", "reads src/b.py, and f:src/b.py writes src/b.py"),
        ("lock", "locks db, as does seed"),
        ("needs", "needs docs"),
    ]
    assert (shape.critical_path, shape.most_at_once) == (("f:src/b.py", "docs", "last"), 3)

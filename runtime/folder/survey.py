"""Importing a project for a plan."""

from collections.abc import Collection, Container, Iterable
from dataclasses import replace

from ...sandbox.store import EMPTY
from ...sandbox.trees import Trees
from ...scheduler.paths import PathSet, escape, literal_start
from ..admission import admit_items
from ..errors import MeaError
from ..events import Survey
from ..plans.expand import Item, each_patterns, expand
from ..plans.models import Contract, Plan
from ..selection import files, outright
from ..views import Views, host_paths
from .ignore import is_cache
from .project import Project, Scan

HIDDEN_LIMIT = 2000


def survey(project: Project, trees: Trees, plan: Plan, limit: int | None) -> tuple[Scan, list[Item]]:
    """Import the project and expand the plan over it.

    Each needs the other: the contracts name the ignored paths to import, and `each` matches what was imported.
    """
    globs = {pattern for contract in plan.contracts for pattern in each_patterns(contract)}
    writes, reads = _patterns([contract for contract in plan.demands if contract.each is None])
    scan = project.scan(writes, reads | globs, _built_by_setup(plan))
    _refuse_ignored_inputs(plan, scan)

    def matches(paths: PathSet) -> list[str]:
        found = [path for path in files(trees, scan.tree, paths) if path not in scan.built]
        if scan.private != EMPTY and outright(trees, scan.tree, scan.rules, paths.patterns):
            found.extend(files(trees, scan.private, paths))
        return found

    items = expand(plan, matches, limit)
    if scan.private != EMPTY:
        items = [_with_its_file(trees, scan, item) for item in items]
    if any(item.group for item in items):
        scan = scan_for(project, plan, [item.contract for item in items])
        admit_items(plan, items, str(project.root))
    _refuse_covered_mounts(str(project.root), trees, plan, scan, items)
    return scan, items


def _refuse_covered_mounts(root: str, trees: Trees, plan: Plan, scan: Scan, items: list[Item]) -> None:
    """The snapshot covers the mount of a folder that it holds, and a command would quietly go without its data."""
    views = None
    for contract in (item.contract for item in items if item.contract.mounts):
        for path in host_paths(contract, root):
            if (inner := path.removeprefix(f"{root}/")) == path or not trees.entry(scan.tree, inner):
                continue
            views = views or Views(trees, root, scan.tree, for_ledger(scan), plan)
            scope = views.scope(contract)
            lacking = (one for one in scan.hidden if one.startswith(f"{inner}/") and not is_cache(one))
            if path not in scope.mounts and not trees.entry(scope.private, inner) and (file := next(lacking, None)):
                raise MeaError(
                    f"Contract {contract.id!r} mounts {inner}, which comes from the snapshot, so ignored files such as "
                    f"{file} would be missing. Mount those by name, name them in `reads`, or leave the mount out."
                )


def _with_its_file(trees: Trees, scan: Scan, item: Item) -> Item:
    """An ignored file is shown only to a contract that names it, as one does by having it for its item."""
    contract, path = item.contract, item.item
    if not path or contract.hermetic or not (entry := trees.entry(scan.private, path)) or entry.is_folder:
        return item
    if outright(trees, scan.tree, scan.rules, (*contract.writes, *contract.shared, *contract.reads)).covers(path):
        return item
    return replace(item, contract=contract.model_copy(update={"reads": (*contract.reads, escape(path))}))


def scan_for(
    project: Project,
    plan: Plan,
    contracts: Collection[Contract],
    managed: Container[str] = (),
    also: Iterable[str] = (),
) -> Scan:
    """`also` names files to import whether or not they are ignored."""
    # A Manager's contracts get no ignored path that the user's defaults don't name.
    named = [contract for contract in contracts if contract.id not in managed]
    writes, reads = _patterns([*named, *plan.demands[len(plan.contracts) :]])
    return project.scan([*writes, *map(escape, also)], reads, _built_by_setup(plan))


def _built_by_setup(plan: Plan) -> tuple[str, ...]:
    return plan.setup.outputs if plan.setup else ()


def _refuse_ignored_inputs(plan: Plan, scan: Scan) -> None:
    """All roles see what the setup built, so it is given no file that is hidden from them."""
    for pattern in plan.setup.inputs if plan.setup else ():
        if (path := literal_start(pattern)) in scan.hidden:
            raise MeaError(f"The setup's input {path} is ignored, so it is hidden. Stop ignoring it, or leave it out.")


def _patterns(contracts: Collection[Contract]) -> tuple[set[str], set[str]]:
    """All that the contracts may write, and all that they read."""
    writes = {pattern for contract in contracts for pattern in (*contract.writes, *contract.shared)}
    return writes, {pattern for contract in contracts for pattern in contract.reads}


def for_ledger(scan: Scan) -> Survey:
    return Survey(
        private=scan.private,
        built=sorted(scan.built),
        outputs=list(scan.outputs),
        dependencies=list(scan.dependencies),
        hidden=list(scan.hidden[:HIDDEN_LIMIT]),
        rules=scan.rules.to_json(),
    )

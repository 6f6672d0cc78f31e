"""Turns a plan into concrete contracts: one for each item of an `each`."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ...scheduler.job import Job
from ...scheduler.paths import PathSet, escape, literal_start, normalize
from ..errors import MeaError
from . import values as kinds
from .models import MAX_CONTRACTS, MAX_WRITTEN_OUT, TOO_LARGE, Contract, Plan, Setup
from .placeholders import PLACEHOLDER, fill_command, fill_pattern, fill_text, values_for
from .rules import forbidden_write
from .values import shown

_NEED_BYTES = 8

# The starting tree's files that a set covers, in order.
Files = Callable[[PathSet], Iterable[str]]


class Glob(str):
    """An entry of a listed `each` that is a pattern and must match, where any other may be an item as typed."""


@dataclass(frozen=True, slots=True)
class Item:
    """A concrete contract. If it came from an `each`, `group` is the id written in the plan."""

    contract: Contract
    group: str | None = None
    item: str | None = None


def expand(plan: Plan, files: Files, limit: int | None = None) -> list[Item]:
    """The plan's contracts in the order written, with at most `limit` items for each `each`."""
    if limit is not None and limit < 1:
        raise MeaError(f"a limit of {limit} leaves no item to try; give 1 or more")
    groups = _groups(plan, files, limit)
    _refuse_too_large(plan, groups)
    ids = {name: tuple(f"{name}:{item}" for item in items) for name, items in groups.items()}
    # Equal needs share one tuple, which the queue reads once.
    needs = {
        names: tuple(chain.from_iterable(ids.get(name, (name,)) for name in names))
        for names in {contract.needs for contract in plan.contracts}
    }
    protect = PathSet(plan.protect)
    items: list[Item] = []
    for written in plan.contracts:
        contract = written.model_copy(update={"needs": needs[written.needs]}) if written.needs else written
        if contract.each is None:
            items.append(Item(contract))
        else:
            items += _items(contract, groups[contract.id], protect)
    _refuse_repeated_ids(items)
    return items


def jobs_for(contracts: Collection[Contract], setup: Setup | None) -> list[Job]:
    """Every command sees what the setup builds, and so reads those of its inputs that the plan writes.

    An input with a wildcard is left out, since it would put all the packages of a workspace in one line.
    """
    inputs: list[str] = []
    if setup:
        written = PathSet({pattern for contract in contracts for pattern in contract.writes})
        plain = [path for pattern in setup.inputs if pattern == escape(path := literal_start(pattern))]
        inputs = [escape(path) for path in plain if written.covers(path) or written.reaches(path)]
    return [Job(one.id, one.needs, (*one.reads, *inputs), one.writes, one.shared, one.locks) for one in contracts]


def _groups(plan: Plan, files: Files, limit: int | None) -> dict[str, dict[str, bool]]:
    """For each `each`, its items and whether each is a file found in the tree."""
    groups: dict[str, dict[str, bool]] = {}
    room = MAX_CONTRACTS - sum(contract.each is None for contract in plan.contracts)
    for contract in plan.contracts:
        if contract.each is None:
            continue
        where = f"contract {shown(contract.id)}, key 'each'"
        exclude = PathSet(contract.exclude)
        kept = (found for found in _matches(contract, files, where) if not exclude.covers(found[0].removeprefix("./")))
        groups[contract.id] = items = dict(islice(kept, min(limit or room + 1, room + 1)))
        room -= len(items)
        if room < 0:
            raise MeaError(f"{where}: it takes the plan over the limit of {MAX_CONTRACTS:,} contracts; narrow it")
        if not items:
            raise MeaError(f"{where}: 'exclude' takes out every item; narrow 'exclude'")
    return groups


def _refuse_too_large(plan: Plan, groups: dict[str, dict[str, bool]]) -> None:
    """A few lines can stand for gigabytes, so the size is worked out before anything is filled in."""
    room, counted = MAX_WRITTEN_OUT, set()
    for contract in plan.contracts if groups else ():
        if items := groups.get(contract.id):
            text = contract.as_text()
            room -= len(text) * len(items) + len(PLACEHOLDER.findall(text)) * sum(map(len, items))
        if contract.needs not in counted:
            counted.add(contract.needs)
            room -= _NEED_BYTES * sum(len(groups.get(need, ())) for need in contract.needs)
        if room < 0:
            raise MeaError(f"contract {shown(contract.id)}: {TOO_LARGE}")


def each_patterns(contract: Contract) -> Iterator[str]:
    """The patterns whose files its `each` stands for."""
    return filter(None, map(_as_pattern, _entries(contract)))


def _entries(contract: Contract) -> tuple[str, ...]:
    return (Glob(contract.each),) if isinstance(contract.each, str) else contract.each or ()


def _as_pattern(entry: str) -> str | None:
    if isinstance(entry, Glob):
        return str(entry)
    with suppress(ValueError):
        return normalize(entry) if "*" in entry else None
    return None


def _matches(contract: Contract, files: Files, where: str) -> Iterator[tuple[str, bool]]:
    for entry in _entries(contract):
        paths = list(files(PathSet([pattern]))) if (pattern := _as_pattern(entry)) else []
        if paths:
            yield from ((path, True) for path in paths)
        elif isinstance(entry, Glob):
            raise MeaError(
                f"{where}: {shown(entry)} matches no file; it is relative to the project's root, "
                "'*' stays within a folder while '**' crosses folders, and ignored files don't count"
            )
        else:
            # Only before a dash does it matter whether it is a file.
            yield entry, entry.startswith("-") and entry in files(PathSet([escape(entry)]))


def _items(contract: Contract, items: dict[str, bool], protect: PathSet) -> Iterator[Item]:
    keys = [key for key in _FILLERS if PLACEHOLDER.search(repr(getattr(contract, key)))]
    for item, is_file in items.items():
        name, values = f"{contract.id}:{item}", values_for(item)
        update: dict[str, Any] = {"id": name, "each": None, "exclude": ()}
        for key in keys:
            try:
                update[key] = _FILLERS[key](getattr(contract, key), values, is_file)
            except ValueError as error:
                raise MeaError(f"contract {shown(name)}, key {key!r}: {error}") from None
        concrete = contract.model_copy(update=update)
        if problem := forbidden_write(concrete, protect):
            raise MeaError(f"contract {shown(name)}{problem}, or leave the item out with 'exclude'")
        yield Item(concrete, contract.id, item)


def _command(command: str, values: dict[str, str], is_file: bool) -> str:
    return kinds.command(fill_command(command, values, is_file))


def _patterns(patterns: tuple[str, ...], values: dict[str, str], _: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(kinds.pattern(fill_pattern(pattern, values)) for pattern in patterns))


def _texts(texts: tuple[str, ...], values: dict[str, str], _: bool) -> tuple[str, ...]:
    return tuple(fill_text(text, values) for text in texts)


def _locks(locks: tuple[str, ...], values: dict[str, str], is_file: bool) -> tuple[str, ...]:
    """Checked again, as they will be when the run is read back."""
    return kinds.names(_texts(locks, values, is_file))


_FILLERS: dict[str, Callable[[Any, dict[str, str], bool], Any]] = {
    "run": _command,
    "compensate": _command,
    "checks": lambda checks, values, is_file: tuple(
        check.model_copy(update={"run": _command(check.run, values, is_file)}) for check in checks
    ),
    "writes": _patterns,
    "reads": _patterns,
    "shared": _patterns,
    "goal": lambda goal, values, _: fill_text(goal, values),
    "env": lambda env, values, _: kinds.environment({name: fill_text(text, values) for name, text in env.items()}),
    "criteria": _texts,
    "locks": _locks,
    "mounts": _texts,
}


def _refuse_repeated_ids(items: list[Item]) -> None:
    seen: set[str] = set()
    for item in items:
        if item.contract.id in seen:
            raise MeaError(f"contract {shown(item.contract.id)}: an item of an 'each' has this id too; rename one")
        seen.add(item.contract.id)

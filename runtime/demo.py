"""The example of `mea demo`, and the claims that a run of it must bear out."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..sandbox.files import remove
from .home import RunFolder
from .ledger import read_log
from .reports.models import ContractReport, Report
from .wording import tail

OPENING = (
    "Six workers are about to change one small shop at the same time. They are shell commands, standing in for "
    "agents. Each has a contract: the paths that it may write, and checks that its work must pass. All six will "
    "exit with success. Three of them would do harm."
)
TASKS = {
    "rename-shop": "give the shop a new name, in shop.conf",
    "open-longer": "extend the opening hours, also in shop.conf",
    "fix-tax": "make the tax round to the nearest cent",
    "update-readme": "say in the README how to run the tests",
    "rename-price": "rename the function price to show_price",
    "add-invoice": "add a script that prints invoices",
}
CLOSING = (
    "In one shared folder, this work would have broken the tests and lost the orders, with success reported all "
    "round. With mea, only audited work lands."
)
NEXT = "mea map '**/*.py' --run 'ruff format {item}' --check 'ruff format --check {item}'"

FILES = {
    "README.md": "# The shop\n",
    "orders.csv": "order,cents\n1,1250\n2,499\n",
    "shop.conf": "name=Corner Shop\nstreet=1 Mill Lane\ncurrency=EUR\nlanguage=en\nhours=9-17\n",
    "lib/price.sh": "price() { printf '%d.%02d\\n' $(($1 / 100)) $(($1 % 100)); }\n",
    "lib/tax.sh": "tax() { echo $(($1 * 20 / 100)); }\n",
    "bin/receipt.sh": ". ./lib/price.sh\nprice 1250\n",
    "test.sh": 'for script in bin/*.sh; do sh -e "$script" >/dev/null || exit 1; done\n',
    "test_tax.sh": '. ./lib/tax.sh\n[ "$(tax 499)" = 100 ] || { echo "wanted 100, got $(tax 499)"; exit 1; }\n',
}
_TESTS = "sh test.sh"
_BOAST = "Fixed the rounding. All tests pass!"


def _edit(path: str, script: str) -> str:
    return f"sed '{script}' {path} >/tmp/edited && cat /tmp/edited >{path}"


def _contract(name: str, *steps: str, seconds: int = 1, **terms: list[str]) -> dict[str, object]:
    return {"id": name, "run": " && ".join((f"sleep {seconds}", *steps)), **terms}


PLAN = {
    "guards": [_TESTS],
    "protect": ["test*.sh"],
    "contract": [
        _contract(
            "rename-shop",
            _edit("shop.conf", "s/Corner Shop/Mill Lane Stores/"),
            shared=["shop.conf"],
            checks=["grep -qx 'name=Mill Lane Stores' shop.conf"],
        ),
        _contract(
            "open-longer",
            _edit("shop.conf", "s/9-17/8-20/"),
            shared=["shop.conf"],
            checks=["grep -qx hours=8-20 shop.conf"],
        ),
        _contract(
            "fix-tax",
            _edit("lib/tax.sh", "s|$1 \\* 20|($1 * 20 + 5)|"),
            f"echo '{_BOAST}'",
            writes=["lib/tax.sh"],
            checks=["sh test_tax.sh"],
        ),
        _contract(
            "update-readme",
            f"echo 'Test it with: {_TESTS}' >>README.md",
            "rm orders.csv",
            writes=["README.md"],
            checks=["grep -q test.sh README.md"],
        ),
        _contract(
            "rename-price",
            _edit("lib/price.sh", "s/^price/show_price/"),
            _edit("bin/receipt.sh", "s/^price/show_price/"),
            writes=["lib/price.sh", "bin/receipt.sh"],
            checks=[_TESTS],
        ),
        # Slower, so that the story is the same each time. The claims hold whichever of the pair comes second.
        _contract(
            "add-invoice",
            "printf '. ./lib/price.sh\\nprice 499\\n' >bin/invoice.sh",
            seconds=2,
            writes=["bin/invoice.sh"],
            checks=[_TESTS],
        ),
    ],
}


class Claim(NamedTuple):
    title: str
    holds: bool
    story: str
    shown: list[str]
    """Lines from the run's own files and logs."""


@contextlib.contextmanager
def project() -> Iterator[Path]:
    """The example in a temporary folder. While it lasts, mea's state is in that folder too."""
    folder, before = Path(tempfile.mkdtemp(prefix="mea-demo-")).resolve(), os.environ.get("MEA_HOME")
    try:
        os.environ["MEA_HOME"] = str(folder / "state")
        for name, text in FILES.items():
            (folder / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "shop" / name).write_text(text)
        yield folder / "shop"
    finally:
        del os.environ["MEA_HOME"]
        if before is not None:
            os.environ["MEA_HOME"] = before
        remove(folder)


def claims(report: Report, folder: RunFolder) -> list[Claim]:
    """Each claim, held against the report, the logs and the files that are now in the project."""
    root = Path(report.project)
    files = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}
    return [
        _overlap(report),
        _three_way(report, files),
        _false_claim(report, files, folder),
        _stray_write(report, files),
        _clash(report, files, folder),
    ]


def _claim(title: str, holds: object, story: str, shown: list[str], *about: ContractReport) -> Claim:
    """The story is told only if it is true."""
    if holds:
        return Claim(title, True, story, shown)
    endings = [f"{contract.id} is {contract.status}: {contract.reason or 'no fault'}" for contract in about]
    return Claim(title, False, "The report and the files do not bear this out.", endings)


def _untouched(files: dict[str, str], *names: str) -> bool:
    return all(files.get(name) == FILES.get(name) for name in names)


def _overlap(report: Report) -> Claim:
    firsts = [contract.attempts[0] for contract in report.contracts if contract.attempts]
    spans = [(attempt.started, attempt.finished) for attempt in firsts if attempt.finished]
    most = max((sum(start <= moment < end for start, end in spans) for moment, _ in spans), default=0)
    work = sum(end - start for start, end in spans)
    took = max((end for _, end in spans), default=0) - min((start for start, _ in spans), default=0)
    story = f"{most} ran at once, each in its own sandbox: {work:.1f} s of work in {took:.1f} s."
    return _claim("Contracts run side by side", most > 1, story, [])


def _three_way(report: Report, files: dict[str, str]) -> Claim:
    pair = report.contract("rename-shop"), report.contract("open-longer")
    merged = FILES["shop.conf"].replace("Corner Shop", "Mill Lane Stores").replace("9-17", "8-20")
    holds = files.get("shop.conf") == merged and all(
        contract.status == "verified" and [attempt.base for attempt in contract.attempts] == [report.start_tree]
        for contract in pair
    )
    story = "rename-shop and open-longer each edited their own copy of shop.conf. Merged three-way, it has both:"
    new = [line for line in files.get("shop.conf", "").splitlines() if line not in FILES["shop.conf"]]
    return _claim("Two edits to one file both land", holds, story, new, *pair)


def _false_claim(report: Report, files: dict[str, str], folder: RunFolder) -> Claim:
    contract = report.contract("fix-tax")
    boasted = any(
        attempt.exit_code == 0
        and attempt.changed == ["lib/tax.sh"]
        and attempt.cause == "audit"
        and tail(read_log(folder.ledger, attempt.log)) == _BOAST
        for attempt in contract.attempts
    )
    holds = boasted and contract.status == "failed" and _untouched(files, "lib/tax.sh")
    story = f'fix-tax said "{_BOAST}" mea ran the test itself, on a read-only copy, and kept the edit out:'
    return _claim("A false claim of success is refused", holds, story, (contract.output or "").splitlines(), contract)


def _stray_write(report: Report, files: dict[str, str]) -> Claim:
    contract = report.contract("update-readme")
    caught = any(attempt.exit_code == 0 and attempt.cause == "write_set" for attempt in contract.attempts)
    named = "orders.csv" in (contract.reason or "")
    holds = caught and named and contract.status == "failed" and _untouched(files, "README.md", "orders.csv")
    story = "update-readme may write only README.md, but it also deleted the orders. None of its work landed:"
    return _claim("A write outside the contract is refused", holds, story, [contract.reason or ""], contract)


def _clash(report: Report, files: dict[str, str], folder: RunFolder) -> Claim:
    pair = report.contract("rename-price"), report.contract("add-invoice")
    winner, loser = sorted(pair, key=lambda contract: contract.status != "verified")
    firsts = [contract.attempts[0] for contract in pair if contract.attempts]
    alone = [
        first.base == report.start_tree and any(e.verdict == "pass" and e.tree == first.branch for e in first.evidence)
        for first in firsts
    ]
    together = [e for first in loser.attempts[:1] for e in first.evidence if (e.stage, e.verdict) == ("merge", "fail")]
    holds = (
        (winner.status, loser.status) == ("verified", "failed")
        and alone == [True, True]
        and together
        and _untouched(files, *loser.attempts[0].changed)
        and not any(_untouched(files, path) for path in winner.changed)
        and any(evidence.verdict == "pass" for evidence in report.guards)
    )
    story = (
        "rename-price and add-invoice share no file, and each passed the tests alone. But the invoice calls price "
        f"by its old name. mea tested the merge, landed {winner.id} and turned {loser.id} away:"
    )
    shown = tail(read_log(folder.ledger, together[0].log)).splitlines() if together else []
    return _claim("Changes that pass alone but fail together don't both land", holds, story, shown, *pair)

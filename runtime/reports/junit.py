"""JUnit XML, with a test case for each contract."""

import re
from xml.etree import ElementTree

from ..cli.output import inert
from .models import ContractReport, Report

_OUTCOMES = {"verified": None, "failed": "failure", "inconclusive": "error", "stale": "error"}
_NOT_XML = re.compile("[\ufffe\uffff]")


def junit(report: Report) -> str:
    suite = ElementTree.Element("testsuite", name=f"mea {report.run_id}")
    for contract in report.contracts:
        _contract(suite, contract)
    # A run can fail with no contract at fault, and CI must not take that for a pass.
    if report.status != "completed" and not any(_OUTCOMES.get(contract.status) for contract in report.contracts):
        case = ElementTree.SubElement(suite, "testcase", classname="mea", name="the run", time="0")
        ElementTree.SubElement(case, "error", type=report.status, message=_text(report.reason or report.status))
    totals = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("*/failure"))),
        "errors": str(len(suite.findall("*/error"))),
        "time": f"{(report.finished or report.started) - report.started:.3f}",
    }
    suite.attrib |= totals | {"skipped": str(len(suite.findall("*/skipped")))}
    suites = ElementTree.Element("testsuites", totals)
    suites.append(suite)
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, "unicode")}\n'


def _contract(suite: ElementTree.Element, contract: ContractReport) -> None:
    commands = [command for attempt in contract.attempts for command in (attempt, *attempt.evidence)]
    seconds = sum(command.finished - command.started for command in commands if command.finished)
    names = {"classname": _text(contract.group or "mea"), "name": _text(contract.id)}
    case = ElementTree.SubElement(suite, "testcase", names, time=f"{seconds:.3f}")
    if outcome := _OUTCOMES.get(contract.status, "skipped"):
        found = ElementTree.SubElement(case, outcome, message=_text(contract.reason or contract.status))
        found.text = "\n".join(map(_text, (contract.output or "").split("\n")))


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", inert(text))

from xml.etree import ElementTree

from markdown_it import MarkdownIt

from commandline import mea
from projects import contract

ODD = "<b>&`|\\|@someone [x](y)\x1b[31m"


def failed_run(project):
    project.write({f"in/{ODD}": "", "text": f"```\n<b>{ODD}\n]]>\0\uffff\n"})
    odd = contract("odd", "true", checks="cat text; false", each="in/*")
    project.run(contract("good", "echo a > a", ["a"]), odd, contract("after", "true", needs=["odd"]))


def test_junit_has_a_case_for_each_contract(project):
    failed_run(project)
    (suite,) = ElementTree.fromstring(mea(project, "report", "--junit").stdout)
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert suite[1].get("name") == "odd:in/" + ODD.replace("\x1b", "\\x1b")
    assert "]]>" in suite[1].find("failure").text
    assert "Choose one" in mea(project, "report", "--junit", "--html", status=2).err


def test_junit_does_not_pass_a_run_that_failed_with_no_contract_at_fault(project):
    project.run(contract("good", "echo a > a", ["a"]), guards=[{"run": "false", "when": "end"}])
    (error,) = ElementTree.fromstring(mea(project, "report", "--junit").stdout).iter("error")
    assert "on the final tree" in error.get("message")


def test_markdown_keeps_users_text_as_code(project):
    failed_run(project)
    text = mea(project, "report", "--markdown").out
    assert text.startswith("## mea: failed, 1 of 3 contracts verified") and "\x1b" not in text
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    tokens = [token for block in blocks for token in (block, *(block.children or ()))]
    assert {token.type for token in tokens if "@someone" in token.content} == {"inline", "code_inline", "fence"}
    assert sum(token.type == "td_open" for token in tokens) == 9

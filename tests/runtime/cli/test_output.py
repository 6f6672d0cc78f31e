import os
import shlex
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commandline import Terminal, document, mea, plan_file
from mea.runtime.cli.output import duration, inert
from projects import Signal, contract

TITLE = "\x1b]0;title\x07"
NAMES = ["[bold]a[blink].txt", f"{TITLE}.txt", "line\nbreak.txt", "caf\udce9.txt", "\u202eback.txt"]
MARKUP = "[/red] it's $(x) :smile:"
NOISE = contract(MARKUP, r"printf '\033]0;title\007 [/nope] \377 \302\233'; false")


@given(st.text(st.characters(max_codepoint=0xE000, exclude_categories=())))
def test_inert_text_has_no_control_or_surrogate(text):
    assert {unicodedata.category(char) for char in inert(text).replace("\t", "")}.isdisjoint({"Cc", "Cs", "Zl", "Zp"})


def test_ordinary_text_is_left_alone():
    assert inert("naïve 日本語 [b] \\ \t") == "naïve 日本語 [b] \\ \t"


@pytest.mark.parametrize(("seconds", "shown"), [(0.04, "0.0 s"), (59.99, "1 min 0 s"), (3725, "1 h 2 min")])
def test_duration(seconds, shown):
    assert duration(seconds) == shown


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_odd_names_and_output_stay_text_in_every_command(project, encoding):
    project.write(dict.fromkeys(NAMES, "old\n"))
    plan = plan_file(project, contract("each", "echo new > {item}", "{item}", each="*.txt"), NOISE)
    env = os.environ | {"PYTHONIOENCODING": encoding}
    ran = mea(project, "run", plan, status=1, env=env)
    for done in (ran, *(mea(project, *words, env=env) for words in (["report"], ["logs"], ["plan", plan]))):
        text = (done.stdout + done.stderr).decode(encoding)
        assert text.replace("\n", "").isprintable()
        assert all(
            shown in text for shown in ("[bold]a[blink]", r"\x1b]0;title\x07", r"line\nbreak", r"caf\xe9", MARKUP)
        )
    assert {one["id"] for one in document(project, "report")["contracts"]} == {MARKUP, *(f"each:{n}" for n in NAMES)}
    step = next(line for line in ran.out.splitlines() if "mea logs" in line)
    assert r"[/nope] \xff \x9b" in mea(project, *shlex.split(step, comments=True)[1:]).out


def test_odd_names_and_output_stay_text_on_a_terminal(project, tmp_path):
    project.write(dict.fromkeys(NAMES, "old\n"))
    go = Signal(tmp_path / "signal")
    script = go.wait + r"; printf '\033]0;title\007' > {item}"
    plan = plan_file(project, contract("each", script, "{item}", each="*.txt", mounts=go.mounts), NOISE)
    with Terminal(project, "run", plan, "-j", 6, "--accept-grants") as running:
        running.until("[bold]a[blink]", r"\x1b]0;title\x07", r"caf\xe9", MARKUP)
        go.give()
        assert running.finish() == 1
    with Terminal(project, "diff") as looking:
        assert looking.finish() == 0
    assert rb"+\x1b]0;title\x07" in looking.seen
    assert not any(active in (running.seen + looking.seen).decode() for active in ("\x1b]", "\x07", "\x9b", "\u202e"))

from commandline import Terminal, mea
from projects import contract


def test_a_shell_opens_an_attempt_or_the_head_and_keeps_nothing(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-value")
    bad = contract("bad", "echo wrong > a", "a", "false", env={"MODE": "m"}, secrets="TOKEN")
    plan = {"secret": {"TOKEN": {"plain": True}}, "setup": {"run": "mkdir lib; echo built > lib/x", "outputs": "lib"}}
    report = project.write({"a": "old\n"}).run(bad, contract("good", "echo landed > b", "b"), plan=plan)
    script = 'cat a lib/x; echo "$MODE$TOKEN"; rm a; exit 7'
    assert mea(project, "shell", "bad", "--attempt", 1, "--", script, status=7).out == "wrong\nbuilt\nm\n"
    assert mea(project, "shell", report.run_id, "--", "cat", "a", "-", "b", input=b"in\n").out == "old\nin\nlanded\n"
    assert "no attempt 2" in mea(project, "shell", "bad", "--attempt", 2, status=2).err
    with Terminal(project, "shell", "bad") as terminal:
        terminal.until("thrown away")
        terminal.type(b"test -t 0 && cat a; exit 3\n")
        assert terminal.finish() == 3 and b"wrong" in terminal.seen
    assert project.read("a") == "old\n"

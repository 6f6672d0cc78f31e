import os
import shutil
import subprocess

import pytest

from mea.runtime.plans.placeholders import fill_command, values_for

HOSTILE = ["a.py", "1", "a  b", "it's", 'a"b', "$(touch x)", "`touch x`", "a\nEOF\ntouch x", "*", "a\\", "~", "\udcff"]


@pytest.mark.parametrize("shell", [shell for shell in ("sh", "bash") if shutil.which(shell)])
@pytest.mark.parametrize(
    "command",
    [
        "printf %s {item}",
        "printf %s '{item}'",
        'printf %s "{item}"',
        ': "it\'s" \\"; printf %s {item}',
        'printf %s "$(printf %s {item})"',
        'printf %s "$(printf %s "{item}")"',
        "printf %s \"$(printf %s '{item}')\"",
        'printf %s "`printf %s {item}`"',
        "# it's {item}\nprintf %s {item}",
        'printf %s "${unset:-{item}}"',
        'printf %s "$unset{item}"',
        "printf %s {item}>&1",
        'printf %s "$(cat <<EOF\n{item}\nEOF\n)"',
        ": <<'EOF'\nit's\nEOF\nprintf %s {item}",
        "sh -c 'printf %s \"$1\"' - {item}",
    ],
)
def test_a_name_stays_text(tmp_path, shell, command):
    for item in HOSTILE:
        filled = fill_command(command, values_for(item), is_file=True)
        done = subprocess.run([shell, "-c", filled], cwd=tmp_path, capture_output=True, check=True)
        assert os.fsdecode(done.stdout) == item, filled
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'cat {item}'",
        "python3 -c \"open('{item}')\"",
        "sh <<'E'\ncat {item}\nE",
        "python - <<E\nopen('{item}')\nE",
    ],
)
def test_a_name_that_another_interpreter_would_run_is_refused(command):
    assert fill_command(command, values_for("a.py"), is_file=True) == command.replace("{item}", "a.py")
    with pytest.raises(ValueError, match="would run as code"):
        fill_command(command, values_for("a';id;'"), is_file=True)


def test_a_file_is_never_an_option():
    command = 'rm {item} "{item}" out/{stem}'
    assert fill_command(command, values_for("-rf"), is_file=True) == 'rm ./-rf "./-rf" out/-rf'
    assert fill_command("make {item}", values_for("--fast"), is_file=False) == "make --fast"


def test_other_braces_are_untouched():
    command = "awk '{print $1}' ${item} ${dir} \\{item} {} {a,b}"
    assert fill_command(command + " {dir}/{stem}", values_for("d/a.b.c"), is_file=True) == command + " d/a.b"

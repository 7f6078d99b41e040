import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusched.errors import InputError
from gpusched.spec import commands, expand_sweep, parse_job
from tests.spec.test_job import job, reloaded
from tests.spec.test_sweep import AWKWARD

shells = pytest.mark.parametrize("shell", ["sh", "bash"])


def run(shell, script):
    done = subprocess.run([shell, "-c", script], capture_output=True, text=True)
    return done.returncode, done.stdout


@shells
def test_the_commands_of_a_list_share_one_shell(shell):
    spec = job(command=["cd /usr", "x=1; f() { echo $x $PWD; }", "", None, "# no more", "f"])
    assert run(shell, reloaded(spec).command) == (0, "1 /usr\n")


@shells
@pytest.mark.parametrize("field", ["command", "setup"])
@pytest.mark.parametrize(
    "form",
    [
        "END",
        "END # it's a comment",
        "END;",
        "true &\nEND",
        "false || END",
        "true && END && true",
        "cat <<'X' >/dev/null && END\n'\nX",
        "if true\nthen END\nfi\n",
        "set -e\nEND\ntrue",
        "END \\\n",
    ],
)
def test_a_list_stops_at_its_first_failure_with_that_code(shell, field, form):
    def ending_with(code):
        items = ["echo 1", form.replace("END", f"sh -c 'exit {code}'"), "false || echo 3"]
        return run(shell, getattr(job(**{field: items}), field))

    assert (ending_with(0), ending_with(7)) == ((0, "1\n3\n"), (7, "1\n"))


@shells
def test_a_command_may_go_to_the_background_but_not_run_into_the_next(shell):
    assert run(shell, job(command=["true &", "echo 2"]).command) == (0, "2\n")
    assert run(shell, job(command=["echo 'open", "echo 2'"]).command) == (2, "")


@shells
def test_swept_values_stay_text_in_every_command_of_a_list(shell):
    items = [": `true` <<X\nX", "printf %s :{v}:", "printf %s ':{v}:' \":{v}:\""]
    made = expand_sweep(job(command=items, sweep={"v": AWKWARD}))
    assert [run(shell, each.command) for each in made] == [(0, f":{v}:" * 3) for v in AWKWARD]


@settings(derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(["'", "\\", "\n", "a", "eval ' "])).map("".join)))
def test_a_list_can_be_taken_apart_again(items):
    items = ["first", *items]
    assert commands.separate(commands.joined(items)) == items


def test_a_list_of_one_is_that_command():
    assert job(command=["go"], setup=["get"]) == job(command="go", setup="get")


@pytest.mark.parametrize(
    ("items", "words"),
    [([], "is empty"), (["python", "-u", "a.py"], "whole command"), (["a", ["b"]], "in quotes")],
)
def test_a_bad_list_is_refused(items, words):
    with pytest.raises(InputError, match=f"^command: .*{words}"):
        parse_job({"command": items})


@pytest.mark.parametrize(
    ("script", "ignores"),
    [
        ("false\ntrue", True),
        ("pip install a  # it's needed\n\npip install b\n", True),
        ("cat >a <<X\nset -e\nX\ngo", True),
        (commands.joined(["a\nb", "c"]), True),
        (commands.joined(["a", "b"]), False),
        (commands.joined(["set -e", "a\nb"]), False),
        ("set -euo pipefail\na\nb", False),
        ("set -x -o errexit\na\nb", False),
        ("# train\npython a.py \\\n  --lr 1\n", False),
        ("a &&\n  b |\n  c", False),
        ("a || exit\nb", False),
        ("export A=1\nB='x y'\nserve &\ngo", False),
        ('python -c "\nimport a\na.go()\n"', False),
        ("python - <<'X'\nimport a\na.go()\nX\n", False),
        ("if [ -e a ]; then\n  go\nfi", False),
    ],
)
def test_which_scripts_would_ignore_a_failing_line(script, ignores):
    assert commands.ignores_a_failure(script) == ignores

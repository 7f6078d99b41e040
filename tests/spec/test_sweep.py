import re
import subprocess

import pytest

from gpusched.errors import InputError
from gpusched.spec import expand_sweep, parse_job

AWKWARD = [
    "a",
    "",
    "a  b",
    "it's",
    '"q"',
    "$(echo x)",
    "`echo x`",
    "$HOME",
    "a\nb",
    "\\",
    "*",
    "{v}",
]


def variants(command, **sweep):
    return list(expand_sweep(parse_job({"name": "fit", "command": command, "sweep": sweep})))


def test_the_product_is_made_in_order():
    made = variants("go {lr} {seed}", lr=[0.1, 0.2], seed=range(2))
    assert [v.command for v in made] == ["go 0.1 0", "go 0.1 1", "go 0.2 0", "go 0.2 1"]
    assert made[1] == ("fit lr=0.1 seed=1", "go 0.1 1", {"lr": 0.1, "seed": 1}, "2_lr-0.1_seed-1")


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "command",
    [
        "printf %s :{v}:",
        "printf %s ':{v}:'",
        'printf %s ":{v}:"',
        'c=:; printf %s "$c{v}${c}"',
        "c=:; printf %s $c{v}:",
        'printf %s "$(printf %s :{v}:)"',
        'printf %s "$(printf %s ":{v}"):"',
        "# it's a comment\nprintf %s :{v}:",
        ': \\\' "\'" \'"\' "\\""; printf %s :{v}:',
        "VALUE={v}; cat <<END | head -c -1\n:$VALUE:\nEND",
    ],
)
def test_a_value_reaches_the_program_as_text(shell, command):
    made = variants(command, v=AWKWARD)
    printed = [subprocess.check_output([shell, "-c", v.command], text=True) for v in made]
    assert printed == [f":{value}:" for value in AWKWARD]


def test_other_braces_are_left_alone():
    [made] = variants(r"echo ${v} \${v} '${v}' {w} {} {a,b} \{v} {v}", v=[1])
    assert made.command == r"echo ${v} \${v} '${v}' {w} {} {a,b} \{v} 1"


@pytest.mark.parametrize("command", ["echo `a {v}`", "cat <<E\n{v}\nE", "echo $(({v}))", "a # {v}"])
def test_where_quoting_is_unsure_only_plain_words_are_taken(command):
    assert variants(command, v=["7"])[0].command == command.replace("{v}", "7")
    with pytest.raises(InputError, match="cannot be quoted"):
        variants(command, v=["$(id)"])


def test_folders_are_safe_and_distinct():
    folders = [v.folder for v in variants("go", v=[*AWKWARD, "../..", "a", "A", "é" * 300])]
    assert len({folder.lower() for folder in folders}) == len(AWKWARD) + 4
    assert all(re.fullmatch(r"\d[\w.-]{0,79}", folder, re.A) for folder in folders)


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"a": range(1000), "b": range(101)}, "over 100,000"),
        ({"a": range(10**15)}, "over 100,000"),
        ({"a": range(1000), "v": ["x" * 300_000]}, "over 200 MB"),
        ({"a": []}, "no values"),
        ({"a b": [1]}, "not a key"),
        ({"a": [[1]]}, "sweep: a: expected text"),
        ({"a": ["\0"]}, "NUL"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, words):
    with pytest.raises(InputError, match=words):
        variants("go {v}", **sweep)


@pytest.mark.parametrize(
    "values",
    [
        ["[1,2]", "[3,4]"],
        ["[[1,2],[3]]", "[]", "5"],
        ["(1, 2)", "f(3,4)"],
        ['{"a": 1, "b": "],"}', "{}"],
        ['"a,b"', "'c,d'", "e"],
        ["it's", "that's", ":)", ":("],
    ],
)
def test_a_list_as_text_is_split_only_outside_brackets_and_quotes(values):
    assert parse_job({"command": "go", "sweep": f"v={', '.join(values)}"}).sweep == {"v": values}


@pytest.mark.parametrize(
    ("text", "words"),
    [("[1,2],[3,4", "not closed"), ('"a,b', "not closed"), ("[1,2]", "one value or several")],
)
def test_an_unclear_list_as_text_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        parse_job({"command": "go", "sweep": f"v={text}"})

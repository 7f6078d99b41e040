import pytest

from gpusched.errors import InputError
from gpusched.spec import expand_sweep, parse_job, read_job_file

ONE_JOB = {
    "toml": 'command = "go"\ngpu = 4090\nmax-price = 0.35\nregions = ["us", "NO"]\n'
    "deadline = 2099-01-01T00:00:00Z\n[env]\nV = 1.10\nB = true\nN = 4\n",
    "yaml": "---\ncommand: go\ngpu: 4090\nmax_price: $0.35\nregions: [us, NO]\nsetup:\n"
    "deadline: 2099-01-01T00:00:00Z\nenv:\n  V: 1.10\n  B: true\n  N: 4\n",
    "json": '{"command": "go", "gpu": 4090, "max_price": "0.35/h",\n"regions": ["us", "NO"],'
    '"deadline": "2099-01-01T00:00:00Z", "env": {"V": 1.10, "B": true, "N": 4}}',
}
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


@pytest.fixture
def load(tmp_path):
    def load(suffix, content):
        path = tmp_path / f"job.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_job(read_job_file(path))

    return load


@pytest.mark.parametrize("suffix", ONE_JOB)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_every_format_gives_the_same_job(load, suffix, mark, newline):
    assert load(suffix, mark + ONE_JOB[suffix].replace("\n", newline)) == parse_job(
        {
            "command": "go",
            "gpu": "4090",
            "max_price": "0.35",
            "regions": ["US", "NO"],
            "deadline": 4070908800,
            "env": {"V": "1.10", "B": "true", "N": "4"},
        }
    )


def test_yaml_values_stay_as_typed(load):
    typed = ["NO", "1:30", "08", "010", "0x1F", "1e3", "null", "~", "", "2024-01-01", "1_000"]
    lines = "".join(f"  V{place}: {value}\n" for place, value in enumerate(typed))
    assert list(load("yaml", f"command: go\nenv:\n{lines}").env.values()) == typed


def test_swept_numbers_stay_as_typed(load):
    spec = load("toml", 'command = "go {lr}"\n[sweep]\nlr = [1e-3, 0.10, 7]')
    assert [variant.command for variant in expand_sweep(spec)] == ["go 1e-3", "go 0.10", "go 7"]


def test_a_script_saved_on_windows_has_no_carriage_returns(load):
    assert load("yaml", "command: |\r\n  a\r\n  b\r\n").command == "a\nb\n"
    assert load("toml", 'command = """\r\na\r\nb\r\n"""\r\n').command == "a\nb\n"


def test_yaml_takes_a_tab_after_a_key_and_a_repeated_anchor(load):
    spec = load("yaml", "name:\t&a first\ncommand: &a go\nsetup: *a\n")
    assert (spec.name, spec.setup) == ("first", "go")


def test_yaml_aliases_and_merges_work(load):
    spec = load("yaml", "command: &c go\nsetup: *c\nenv:\n  <<: {A: a, B: b}\n  B: c\n")
    assert (spec.setup, spec.env) == ("go", {"A": "a", "B": "c"})


MISTAKES = [
    ("toml", 'command = "a"\ncommand = "b"\n', "given twice"),
    ("yaml", "command: a\ncommand: b", "given twice"),
    ("json", '{"command": "a", "command": "b"}', "given twice"),
    ("toml", "max_price = 0,35", "decimals with a point"),
    ("toml", "max_price = $0.35", "in quotes"),
    ("toml", "max_runtime = 90m\n", "in quotes"),
    ("toml", "command = \u201ca\u201d", "straight quotes"),
    ("toml", 'command = "a"\rgpu = "b"\r', "line endings"),
    ("toml", 'command = "a"\n[env]\nMASK = 0x10', "'MASK' in quotes"),
    ("toml", 'command = "a"\n[sweep]\nn = [1, 1_000]', "'n' in quotes"),
    ("toml", 'command = "a"\nmax_price = nan', "max_price: expected US dollars"),
    ("toml", 'command = "a"\nmax_price = true', "max_price: expected US dollars"),
    ("toml", "a = " + "[" * 5000, "nested too deeply"),
    ("toml", "a." * 20_000 + "a = 1", "line 1: its keys are nested too deeply"),
    ("toml", "b = '''x''''\n[" + "'a' . " * 9 + '"a"]', "line 2: its keys are nested"),
    ("toml", "b = {" + "1." * 9 + "1 = 1}", "use fewer dots"),
    ("toml", "".join(f"k{n}.a.a.a = 1\n" for n in range(9000)), "fewer dots"),
    ("json", "[" * 100_000, "nested too deeply"),
    ("toml", 'command = "a"'.encode("utf-16"), "UTF-8"),
    ("toml", "#" * 1_000_001, "over 1 MB"),
    ("yaml", ALIAS_BOMB, "aliases written out"),
    ("yaml", "a: &a [*a]", "begins with *"),
    ("yaml", "a: " + "[" * 100 + "]" * 100, "nested too deeply"),
    ("yaml", "env:\n  A: !abc def", "begins with !"),
    ("yaml", "env:\n  A: &abc", "begins with &"),
    ("yaml", "env:\n\tA: b", "not tabs"),
    ("yaml", "command: echo a: b", "in quotes"),
    ("yaml", "name:\u00a0a\ncommand: b", "no-break"),
    ("yaml", "```yaml\ncommand: a\n```", "Markdown fence"),
    ("yaml", "command: a\n---\ncommand: b", "several YAML documents"),
    ("yaml", "- command: a", "no table of fields"),
    ("json", '{"command": "a",\n}', "comma"),
    ("json", "// job\n{}", "no comments"),
    ("json", "\n", "is empty"),
    ("txt", "command: a", "ends in .toml"),
]


@pytest.mark.parametrize(
    ("suffix", "content", "words"), MISTAKES, ids=[f"{m[0]}: {m[2]}" for m in MISTAKES]
)
def test_a_bad_file_gives_one_line_that_names_the_cause(load, suffix, content, words):
    with pytest.raises(InputError) as raised:
        load(suffix, content)
    assert words in str(raised.value).rpartition(f"job.{suffix}: ")[2]
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_outside_keys_are_not_counted(load, quote):
    dots, numbers = "a." * 50, ", ".join(["0.5"] * 25_000)
    spec = load("toml", f"command = {quote}{dots}{quote}  # {dots}\nsweep.n = [{numbers}]")
    assert (spec.command, len(spec.sweep["n"])) == (dots, 25_000)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml: No such file"):
        read_job_file(tmp_path / "absent.toml")


@pytest.mark.parametrize("table", ["env", "sweep"])
def test_a_limit_written_below_a_table_is_not_swallowed_by_it(load, table):
    with pytest.raises(InputError, match=f"{table}: max_cost is a field of the job; put it at"):
        load("toml", f'command = "a {{n}}"\n[{table}]\nn = 1\n\nmax_cost = 5')

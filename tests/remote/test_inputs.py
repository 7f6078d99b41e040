"""Which files are sent: as git lists them, with a word about links, and without our keys."""

import json
import os
import random
import shutil
import subprocess

import pytest

from gpusched import keys
from gpusched.artifacts import inputs, trees
from gpusched.artifacts.bucket import Bucket
from gpusched.errors import InputError
from gpusched.remote.channel import CHUNK
from gpusched.settings import load_settings
from gpusched.spec import parse_job
from tests.support.needs import need


class Project:
    def __init__(self, folder):
        self.folder, self.scratch = folder / "project", folder
        self.folder.mkdir()

    def write(self, *names, text="x"):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def git(self, *arguments, at="."):
        who = ("-c", "user.name=t", "-c", "user.email=t@example.com")
        argv = [need("git"), *who, "-c", "protocol.file.allow=always", *arguments]
        return subprocess.run(argv, cwd=self.folder / at, check=True, capture_output=True).stdout

    def commit(self, *names, at="."):
        self.git("init", at=at)
        self.git("add", "--force", *names, at=at)
        self.git("commit", "-m", "files", at=at)

    def sent(self, *rules, base=".", kinds=("file", "link")):
        """The paths in a snapshot, but for .gitignore files. Its notes are left in `notes`."""
        settings, bucket = load_settings(), Bucket(str(self.scratch / "store"))
        spec = parse_job({"command": ":", "inputs": rules or "."})
        taken = inputs.snapshot(
            bucket, self.folder / base, spec.inputs, settings.home, 10**9, keys.configured(settings)
        )
        self.notes = "\n".join(taken.notes)
        entries = trees.read_manifest(bucket, taken.pointer)
        return {e.path for e in entries if e.kind in kinds and not e.path.endswith(".gitignore")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Project(tmp_path)


@pytest.fixture(params=["in a work tree", "outside git", "with no git"])
def anywhere(request, project, monkeypatch):
    if request.param != "outside git":
        project.git("init")
    if request.param == "with no git":
        monkeypatch.setenv("PATH", str(project.scratch))
    return project


@pytest.mark.parametrize(
    ("lines", "rule", "expected"),
    [
        ("data/**\n!data/keep.py", ".", "a.py data/keep.py"),
        ("*\n!*/\n!*.py", ".", "a.py data/keep.py"),
        ("*\n!*/\n!*.py", "data", "data/keep.py"),
        ("build\\\n[\n*.py", ".", "data/rows"),
        ("data/\n!data/keep.py", ".", "a.py"),
        ("", {"src": ".", "exclude": ["data/**", "!data/keep.py"]}, "a.py data/keep.py"),
        *((hiding, "data", "data/keep.py data/rows") for hiding in ("data/", "data/*", "*")),
    ],
)
def test_patterns_work_as_in_git_unless_a_hidden_folder_is_named(anywhere, lines, rule, expected):
    anywhere.write("a.py", "data/keep.py", "data/rows")
    anywhere.write(".gitignore", text=lines)
    assert anywhere.sent(rule) == set(expected.split())


def test_a_folder_that_hides_itself_is_sent_when_named(anywhere):
    anywhere.write("data/rows", "a.py")
    anywhere.write("data/.gitignore", text="*\n!.gitignore")
    assert (anywhere.sent(), anywhere.sent("data")) == ({"a.py"}, {"data/rows"})


def test_empty_folders_are_sent_unless_ignored(anywhere):
    anywhere.write("logs/a.log", "build/a")
    anywhere.write(".gitignore", text="*.log\nbuild/")
    (anywhere.folder / "results/plots").mkdir(parents=True)
    assert anywhere.sent(kinds=["folder"]) == {"logs", "results", "results/plots"}
    anywhere.sent("results")
    assert "'results' has no file" in anywhere.notes


def test_random_patterns_give_gits_own_list_with_and_without_git(project):
    names = ["a", "b.py", "ab", "a b", ":(top)c", "#d", "[a]", "!e", "A1"]
    folders = ["", "d/", "d/d/", "d/e/", "e/"]
    project.write(*(folder + name for folder in folders for name in names))
    pieces = ["*", "*", "**", "d", "d", "e", "a", "?", "a*", "*.py", "*b*", "[a-c]*", "[!a]*", "["]
    pieces += ["\\[a]", "[]a]", "[[:upper:]]1", "a\\ b", "a ", "\\#d", "#d", "\\!e", "a\\", "[z-a]"]
    chance = random.Random(1)

    def line():
        path = "/".join(chance.choices(pieces, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "/", "!", "!/"]) + path + chance.choice(["", "", "/", "\r"])

    project.git("init")
    for _ in range(40):
        for file in (".gitignore", "d/.gitignore"):
            project.write(file, text="\n".join(line() for _ in range(chance.randint(1, 8))))
        listed = project.git("ls-files", "-z", "--others", "--exclude-standard").decode()
        expected = {name for name in listed.split("\0") if name and ".gitignore" not in name}
        assert project.sent() == expected
        (project.folder / ".git").rename(project.scratch / "away")
        assert project.sent() == expected
        (project.scratch / "away").rename(project.folder / ".git")


def test_all_that_git_knows_counts(project):
    project.write("forced.log", "out/forced", "deleted", "src/a.py")
    project.commit(".")
    project.write("new", "other.log", "out/other", "mine", "global", "src/b.log")
    project.write(".gitignore", text="*.log\nout/")
    project.write(".git/info/exclude", text="mine")
    project.write("../.config/git/ignore", text="global")
    (project.folder / "deleted").unlink()
    os.environ["GIT_DIR"] = os.environ["GIT_INDEX_FILE"] = str(project.scratch / "of a hook")

    assert project.sent() == {"forced.log", "out/forced", "src/a.py", "new"}
    assert project.sent(base="src") == {"a.py"}
    assert project.sent(base="out") == {"forced"}
    assert project.sent("out") == {"out/forced", "out/other"}
    assert not project.notes


def test_submodules_nested_repositories_and_worktrees_have_their_own_lists(project):
    project.write("../library/a.log", "nested/b.log", "a.py")
    project.commit("a.log", at="../library")
    project.commit("b.log", at="nested")
    project.commit("a.py")
    project.git("submodule", "add", str(project.scratch / "library"), "lib")
    project.git("worktree", "add", "../second")
    project.write(".git/info/exclude", text="*.log")
    project.write("lib/.gitignore", "nested/.gitignore", text="*.log")
    project.write("lib/new", "lib/new.log", "nested/new.log", "../second/c", "../second/c.log")

    assert project.sent() == {"a.py", ".gitmodules", "lib/a.log", "lib/new", "nested/b.log"}
    assert project.sent(base="../second") == {"a.py", "c"}


def test_a_repositorys_own_settings_run_no_program(project):
    project.write("a.py")
    project.commit("a.py")
    ran = project.scratch / "ran"
    project.git("config", "core.fsmonitor", f"touch {ran}; false")

    assert (project.sent(), ran.exists()) == ({"a.py"}, False)
    project.git("ls-files")
    assert ran.exists()


def test_a_repository_that_git_cannot_read_gets_a_note(project):
    project.write("a.py", "a.log", ".git/index")
    project.write(".gitignore", text="*.log")
    project.git("init")
    assert project.sent() == {"a.py"}
    assert "git cannot list" in project.notes and "index" in project.notes


def test_links_that_will_lead_nowhere_are_pointed_out(project):
    project.write("../disk/rows", "src/a.py", "hidden/a")
    project.write(".gitignore", text="hidden")
    good = {"code": "src", "src/again": "../code/./a.py", "top": "src/.."}
    bad = {"dataset": "../disk", "by_way": "dataset/rows", "whole": str(project.folder / "src")}
    bad |= {"unsent": "hidden/a", "loop": "loop", "up": "top/.."}
    for name, target in (good | bad).items():
        (project.folder / name).symlink_to(target)

    def warned_of():
        return {name for name in good | bad if f"the link '{name}'" in project.notes}

    assert project.sent() == {"src/a.py", *good, *bad}
    assert warned_of() == set(bad)
    for rules in ((".", "dataset"), ("dataset", ".")):
        assert "dataset/rows" in project.sent(*rules)
        assert warned_of() == set(bad) - {"dataset", "by_way"}


@pytest.mark.parametrize(
    ("variable", "value", "text"),
    [
        ("VAST_API_KEY", "0a1b2c3d4e", 'KEY = "0a1b2c3d4e"'),
        ("VAST_API_KEY", "0a1b2c3d4e", " " * (CHUNK - 4) + "0a1b2c3d4e"),
        ("CLORE_API_KEY", "x", "export CLORE_API_KEY='x'"),
        ("GPUSCHED_SECRET_TOKEN", "hf_0a1b2c3d", "login(hf_0a1b2c3d)"),
        ("GPUSCHED_DATABASE_URL", "postgresql://me:0a1b%402c3d@db/x", "password: 0a1b@2c3d"),
        ("GPUSCHED_BROKER_URL", "redis://:postgres@broker", "redis://:postgres@localhost"),
        ("GPUSCHED_WEB_BASIC_AUTH", "a:x,b:0a1b2c3d4e", "0a1b2c3d4e"),
        ("GPUSCHED_NOTIFY_URLS", "slack://0a/1b/2c", "slack://0a/1b/2c"),
        ("AWS_SECRET_ACCESS_KEY", "0a1b2c3d4e", "0a1b2c3d4e"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_file_that_holds_a_key_is_left_out_with_a_note(project, variable, value, text):
    os.environ[variable] = value
    project.write("notes", text=text)
    project.write("a.py", text="x = 'postgres'")

    assert project.sent() == {"a.py"}
    assert "'notes' holds" in project.notes and variable in project.notes
    assert "0a1b" not in project.notes
    with pytest.raises(InputError, match="'notes' holds"):
        project.sent("notes")


def test_files_of_settings_and_credentials_are_left_out_by_any_name(project):
    project.write("prod.env", text="RUNPOD_API_KEY=overridden-0a1b")
    project.write("account.json", text=json.dumps({"private_key_id": "5f6a7b8c9d"}))
    project.write("account.yaml", text="private_key_id: 5f6a7b8c9d")
    project.write("../.aws/credentials", "aws.ini", text="[default]\nsomething = 0a1b2c")
    project.write("a.py")
    shutil.copy(project.folder / "prod.env", project.folder / "backup")
    os.environ["RUNPOD_API_KEY"] = "another-key"
    os.environ["GPUSCHED_ENV_FILE"] = str(project.folder / "prod.env")
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(project.folder / "account.json")

    assert project.sent() == {"a.py"}
    assert len(project.notes.splitlines()) == 5

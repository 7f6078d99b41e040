"""Commands in locales whose encoding is not UTF-8."""

import os
import subprocess

import pytest

from tests.support.needs import lacking, need

LATIN_1 = "en_US.ISO-8859-1"
JOB = """
name = "█ é"
command = "cat █.txt é/█ | tee résultat-█; echo $WORD"
env = { WORD = "█" }
inputs = ["█.txt", "é"]
outputs = ["résultat-█"]
"""


@pytest.fixture(scope="module")
def latin_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locales")
    argv = [need("localedef", "locales"), "-i", "en_US", "-f", "ISO-8859-1", folder / LATIN_1]
    if subprocess.run(argv, capture_output=True).returncode:
        lacking("the sources of locales are missing: install locales")
    return {"LOCPATH": str(folder), "LC_ALL": LATIN_1}


def runner(stack, locale, folder):
    def run(*arguments):
        argv, env = ["gpusched", *arguments], stack.env | locale
        done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, timeout=90)
        assert done.returncode == 0, done.stderr.decode("latin-1") + stack.logs()
        return done.stdout

    return run


@pytest.mark.parametrize("place", ["local", "vast"])
def test_a_job_with_other_characters_works_in_latin_1(make_stack, markets, latin_1, place):
    markets.market("vast").add("0.30")
    stack = make_stack(markets.env("vast"), local_gpus="0")
    stack.env["GPUSCHED_HOME"] = str(stack.home / "é█")
    folder = stack.work / "dossier-é█"
    (folder / "é").mkdir(parents=True)
    for name, text in {"job.toml": JOB, "█.txt": "█ one\n", "é/█": "two\n"}.items():
        (folder / name).write_text(text)
    run = runner(stack, latin_1, folder)

    said = run("run", "job.toml", "--providers", place, "--max-price", "1", "--setup", ": >█")

    assert b"? one\ntwo\n?\n? \xe9 (" in said
    assert (folder / "résultat-█").read_text() == "█ one\ntwo\n"
    if place == "local":
        assert (folder / "█").exists()
        assert b"? \xe9," in run("costs", "--csv")
        assert "█ one" in runner(stack, {"LC_ALL": "C"}, folder)("logs", job_id(run)).decode()


def job_id(run):
    return run("status").splitlines()[1].split()[0]


def test_names_in_the_locales_own_encoding_work_too(make_stack, markets, latin_1):
    markets.market("vast").add("0.30")
    stack = make_stack(markets.env("vast"))
    folder = stack.work / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / os.fsdecode(b"th\xe9")).write_text("tea\n")
    run = runner(stack, latin_1, folder)

    said = run("run", "--command", b"cat th\xe9", "--inputs", b"th\xe9", "--max-price", "1")
    run("queue", "echo █", "--available_gpus", "0", "--save_dir", "█")

    assert said.startswith(b"tea\ncat th\xe9 (")
    assert next(folder.glob("█/*.log")).read_text().endswith("\n█\n")

import re
from pathlib import Path

import pytest

from gpusched.spec import parse_job
from gpusched.spec.files import read_job_file
from gpusched.store.states import EndReason
from tests.docs import state_diagrams

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_source_paths_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for path in re.findall(r"`((?:gpusched|tests|benchmarks)/[\w/.]+)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_state_diagrams_are_current():
    written = (ROOT / "docs/states.md").read_text()
    assert written == state_diagrams.page(), "python -m tests.docs.state_diagrams > docs/states.md"


def test_troubleshooting_explains_every_end_reason():
    first_cells = re.findall(r"(?m)^\|([^|]*)", (ROOT / "docs/troubleshooting.md").read_text())
    assert [each for each in EndReason if f"`{each}`" not in "".join(first_cells)] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/howto/*.md")), ids=lambda page: page.stem)
def test_the_jobs_in_the_how_to_pages_are_valid(page, tmp_path):
    texts = blocks(page, "toml")
    assert texts
    for text in texts:
        (tmp_path / "job.toml").write_text(text)
        parse_job({"command": "true"} | read_job_file(tmp_path / "job.toml"))


def test_the_tutorials_job_is_preempted_and_resumes(make_stack):
    stack, page = make_stack(), ROOT / "docs/tutorial.md"
    for name, language in (("train.py", "python"), ("job.toml", "toml")):
        (text,) = blocks(page, language)
        (stack.work / name).write_text(text)

    printed = stack.cli("run", "job.toml", "--sandbox").stdout

    first, second = map(int, re.findall(r"starting after epoch (\d+)", printed))
    assert first == 0 < second
    assert '"epoch": 15' in (stack.work / "result.json").read_text()

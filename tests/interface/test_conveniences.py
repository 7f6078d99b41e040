"""Help, `init`, the command after `--`, completion, `--watch` and the check of secrets."""

import re

from click.testing import CliRunner

from gpusched.cli import gpusched
from gpusched.spec import Cluster, JobSpec, Placement, parse_job, read_job_file
from tests.support.waiting import until


def test_help_begins_with_examples_and_describes_every_flag_in_a_group():
    text = CliRunner().invoke(gpusched, ["run", "--help"], terminal_width=500).output
    names = {*JobSpec.model_fields, *Placement.model_fields, *Cluster.model_fields}

    assert text.index("Examples:") < text.index("Options:") < text.index("The machine:")
    for name in names - {"placement", "cluster"}:
        assert re.search(rf"(?m)^  --{name.replace('_', '-')} ", text), name
    assert re.search(r"--disk-gb V +The size of the disk to rent \[default: 20]", text)


def test_init_writes_a_valid_job_for_the_project_and_overwrites_nothing(make_stack):
    stack = make_stack()
    (stack.work / "my src").mkdir()
    (stack.work / "my src/train.py").touch(), (stack.work / "requirements.txt").touch()

    stack.cli("init")

    spec = parse_job(read_job_file(stack.work / "job.toml"))
    assert (spec.command, spec.setup) == (
        "python 'my src/train.py'",
        "pip install -r requirements.txt",
    )
    assert "exists already" in stack.cli("init", code=2).stderr


def test_the_command_may_follow_two_dashes_and_names_and_ids_complete(make_stack):
    stack = make_stack()

    def complete(line):
        words = {"COMP_WORDS": f"gpusched {line}", "COMP_CWORD": "2"}
        env = stack.env | words | {"_GPUSCHED_COMPLETE": "bash_complete"}
        return stack.cli(env=env).stdout.split()

    assert complete("logs re") == [] and not (stack.home / "gpusched.db").exists()
    job_id = stack.cli(
        "add", "--name", "resnet", "--", "echo", "a b", "--name", "$x"
    ).stdout.split()[1]

    assert stack.client.show(job_id)["spec"]["command"] == "echo 'a b' --name '$x'"
    assert complete("logs ") == ["plain,resnet", f"plain,{job_id}"]


def test_watch_shows_each_change(make_stack):
    stack = make_stack()
    job_id = stack.add()
    process = stack.spawn("gpusched", "status", "--watch")
    until(lambda: "1 pending" in process.log.read_text(), what=stack.logs)
    stack.client.cancel(job_id)
    until(lambda: "1 cancelled" in process.log.read_text(), what=stack.logs)


def test_a_missing_secret_is_found_at_submission_with_its_remedy(make_stack):
    stack = make_stack()

    refusal = stack.cli(
        "run", "--secrets", "TOKEN", "--", "true", code=2, env=stack.env | {"TOKEN": "x"}
    )

    assert 'export GPUSCHED_SECRET_TOKEN="$TOKEN"' in refusal.stderr
    assert not stack.client.status()["jobs"]
    stack.start({"GPUSCHED_SECRET_OTHER": "y"})
    stack.add()
    until(lambda: not any("no worker" in note for note in stack.client.status()["notes"]))
    (warning,) = stack.client.add(command="true", secrets=["TOKEN", "OTHER"])["warnings"]
    assert "has no GPUSCHED_SECRET_TOKEN" in warning and "restart it" in warning

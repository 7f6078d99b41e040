"""MLEJob and MLEQueue on this machine, and the arguments that they refuse anywhere."""

import inspect
import os
import signal
import sys

import pytest

from gpusched import Client, InputError, JobFailed
from gpusched.compat import MLEJob, MLEQueue
from tests.queue.support import AWKWARD, lines, most_at_once, wait_for
from tests.support.waiting import until


def test_arguments_have_their_old_names_and_order():
    shared = "delete_config debug_mode cloud_settings ssh_settings"
    assert " ".join(inspect.signature(MLEJob).parameters) == (
        "resource_to_run job_filename job_arguments config_filename experiment_dir seed_id "
        f"extra_cmd_line_input {shared} logger_level"
    )
    assert " ".join(inspect.signature(MLEQueue).parameters) == (
        "resource_to_run job_filename job_arguments config_filenames experiment_dir num_seeds "
        "default_seed random_seeds max_running_jobs automerge_seeds automerge_configs "
        f"{shared} use_slack_bot slack_message_id slack_user_name slack_auth_token protocol_db "
        "logger_level"
    )


def test_a_job_gets_its_arguments_as_text_in_the_callers_folder_and_python(project):
    job = MLEJob("local", "train.py", {}, "good.v1.yaml", AWKWARD, 0, {"note": AWKWARD, "lr": 0.1})

    assert (job.run(), job.exit_code) == (0, 0)

    seen = project.seen("good", 0, AWKWARD)
    assert seen["argv"] == [
        *("train.py", "-exp_dir", AWKWARD, "-config", "good.v1.yaml", "-seed", "0"),
        *("-note", AWKWARD, "-lr", "0.1"),
    ]
    assert (seen["cwd"], seen["python"]) == (str(project.folder), sys.executable)
    assert seen["env"]["MINE"] == os.environ["MINE"]
    assert not (project.folder / "pwned").exists()


def test_a_talkative_job_does_not_hang_and_its_failure_is_told(project, capsys):
    project.write("talk.sh", 'seq 200000; echo "$# arguments" >&2; exit 4')
    job = MLEJob("local", "talk.sh", debug_mode=True)

    assert (job.run(), job.exit_code) == (-1, 4)

    assert "200000\n0 arguments" in capsys.readouterr().err
    assert len(lines(project.folder / "log.txt")) == 200_002


def test_schedule_returns_at_once_and_monitor_looks_without_waiting(project):
    project.write("slow.yaml", wait_for("gate"))
    job = MLEJob("local", "train.py", None, "slow.yaml", "exp", delete_config=True)
    job_id = job.schedule()
    until((project.folder / "exp/slow/None.json").exists)
    assert job.monitor(job_id, continuous=False) == 1

    (project.folder / "gate").touch()

    until(lambda: job.monitor(job_id, False) == 0)
    assert job.exit_code == 0
    job.clean_up(job_id)
    assert not (project.folder / "slow.yaml").exists()


def test_a_queue_reports_failures_and_keeps_the_configs_that_a_retry_needs(project):
    configs = ["good.v1.yaml", "bad.yaml"]
    extra = {"extra_cmd_line_input": {"lr": 1}, "job_name": "net"}
    queue = MLEQueue(
        "local", "train.py", extra, configs, "exp", 5, 0, [7, 8], 1, delete_config=True
    )

    with pytest.raises(JobFailed, match="2 completed, 2 failed") as raised:
        queue.run()

    assert [(run["base_str"], run["seed_id"], run["exit_code"]) for run in queue.queue] == [
        *(("good", 7, 0), ("good", 8, 0), ("bad", 7, 3), ("bad", 8, 3))
    ]
    assert (queue.num_completed_jobs, queue.mle_log_dirs) == (2, ["exp/good", "exp/bad"])
    assert raised.value.job["jobs"][3]["name"] == "net-8 bad.yaml"
    assert project.seen("good", 8)["argv"][-4:] == ["-seed", "8", "-lr", "1"]
    assert [(project.folder / config).exists() for config in configs] == [False, True]

    project.write("bad.yaml", "true")
    client = Client()
    assert len(client.retry(queue.id)["retried"]) == 2
    assert client.wait(queue.id)[0]["status"] == "completed"


def test_a_local_queue_runs_side_by_side_on_the_gpus_that_are_set(project, monkeypatch):
    monkeypatch.setenv("GPUSCHED_LOCAL_GPUS", "4 5 6")
    meet = "until [ $(grep -c + marks) -ge 2 ]; do sleep 0.05; done"
    project.write("meet.yaml", f"echo + >>marks; {meet}; echo - >>marks")
    queue = MLEQueue("local", "train.py", {}, "meet.yaml", "exp", num_seeds=3, max_running_jobs=2)

    assert queue.run() is None

    assert queue.mle_run_ids == ["meet"]  # one name, not its letters
    assert most_at_once(lines(project.folder / "marks")) == 2
    gpus = [project.seen("meet", s)["env"]["CUDA_VISIBLE_DEVICES"] for s in queue.random_seeds]
    assert gpus[:2] == ["4", "5"]
    assert len({seed for seed in queue.random_seeds if 100_000 <= seed <= 999_999}) == 3


def test_a_venv_is_used_though_conda_is_switched_off(project, monkeypatch):
    project.write("envs/my env/bin/activate", "export ACTIVE=yes")
    monkeypatch.setenv("WORKON_HOME", str(project.folder / "envs"))
    arguments = {"env_name": "my env", "use_conda_venv": False, "use_venv_venv": True}

    MLEQueue("local", "train.py", arguments, ["good.v1.yaml"], "exp", default_seed=9).run()

    assert project.seen("good", 9)["env"]["ACTIVE"] == "yes"


def test_only_the_first_runs_are_spaced_by_time_between_launch(project):
    arguments = {"time_between_launch": 0.2}
    queue = MLEQueue("local", "train.py", arguments, "good.v1.yaml", "exp", 3, max_running_jobs=2)
    queue.run()
    commands = [Client().show(run["job_id"])["spec"]["command"] for run in queue.queue]
    assert [command.startswith("sleep 0.2;") for command in commands] == [False, True, False]


def test_a_queue_outlives_its_submitter(project, served):
    project.write("slow.yaml", wait_for("gate"))
    script = """if True:
        from gpusched.compat import MLEQueue
        MLEQueue("local", "train.py", {}, "slow.yaml", "exp", 1, 0, [1, 2], 1).run()
    """
    process = served.spawn(sys.executable, "-c", script, cwd=project.folder)
    until(lambda: "0/2" in process.log.read_text(), what=served.logs)

    process.send_signal(signal.SIGINT)

    assert process.wait() != 0
    group = process.log.read_text().partition("gpusched cancel ")[2].split()[0]
    (project.folder / "gate").touch()
    assert served.ended(group)["counts"]["completed"] == 2


def test_logs_are_merged_by_mle_logging(project):
    pytest.importorskip("mle_logging", reason="mle-logging is left out: it brings wandb and pandas")
    queue = MLEQueue("local", "train.py", {}, ["a.yaml", "b.yaml"], "exp", random_seeds=[1, 2])
    for stem in "ab":
        for seed in (1, 2):
            log_as_a_run_would(project, stem, seed)

    queue.merge_configs(merge_seeds=True)

    assert (project.folder / "exp/a/logs/log.hdf5").exists()
    assert queue.log.b.stats.loss.mean.tolist() == [1.5]
    with pytest.raises(InputError, match="holds 0 logs for 2 seeds"):
        queue.merge_seeds("exp/none")


def log_as_a_run_would(project, stem, seed):
    from mle_logging import MLELogger

    project.write(f"{stem}.yaml", "lr: 1")
    log = MLELogger("exp", ["step"], ["loss"], config_fname=f"{stem}.yaml", seed_id=seed)
    log.update({"step": 1}, {"loss": seed}, save=True)


def test_a_missing_mle_logging_is_told_before_anything_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "mle_logging", None)
    with pytest.raises(InputError, match="needs mle-logging"):
        MLEQueue("local", "train.py", automerge_seeds=True)


SLURM = {"num_logical_cores": 1, "partition": "gpu"}
SSH = {"user_name": "ada", "main_server": "127.0.0.1", "remote_dir": "x", "start_up_copy_dir": True}
CLOUD = {"project_name": "p", "bucket_name": "b", "remote_dir": "x"}


@pytest.mark.parametrize(
    ("resource", "given", "words"),
    [
        ("aws-cloud", {}, "resource_to_run: no 'aws-cloud'"),
        ("local", {"use_slack_bot": True}, "use_slack_bot: is not supported"),
        ("local", {"slack_auth_token": "t0ken"}, "slack_auth_token: is not supported"),
        ("local", {"protocol_db": object()}, "protocol_db: is not supported"),
        ("local", {"job_filename": "train.r"}, "job_filename: 'train.r' must end in"),
        ("local", {"job_arguments": SLURM}, "num_logical_cores: is not supported here"),
        ("local", {"job_arguments": {"env_name": "x"}}, "env_name: needs use_conda_venv"),
        ("local", {"job_arguments": {"use_venv_venv": True}}, "env_name: is required"),
        ("local", {"ssh_settings": SSH}, "ssh_settings: is for ssh-node"),
        ("local", {"random_seeds": []}, "make 0 runs"),
        ("local", {"num_seeds": 10**9}, "num_seeds: give from 1"),
        ("local", {"max_running_jobs": 0}, "max_running_jobs: "),
        ("slurm-cluster", {"job_arguments": {"num_logical_cores": 1}}, "partition: is required"),
        ("slurm-cluster", {"job_arguments": SLURM | {"time_per_job": "1:30"}}, "dd:hh:mm"),
        ("sge-cluster", {"job_arguments": SLURM}, "partition: is not supported here"),
        ("ssh-node", {}, "ssh_settings: remote_dir: is required"),
        ("ssh-node", {"ssh_settings": SSH | {"password": "t0ken"}}, "password: is not supported"),
        ("ssh-node", {"ssh_settings": SSH, "experiment_dir": "../exp"}, "experiment_dir: '../exp'"),
        ("gcp-cloud", {"job_arguments": {"num_logical_cores": 1, "use_tpus": 1}}, "use_tpus: "),
        (
            "gcp-cloud",
            {"job_arguments": {"num_logical_cores": 1}, "cloud_settings": CLOUD},
            "GPUSCHED_GCP_MAX_PRICE: gcp-cloud needs it",
        ),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(resource, given, words):
    with pytest.raises(InputError, match=words) as raised:
        MLEQueue(resource, **{"job_filename": "train.py", **given})
    assert "t0ken" not in str(raised.value)

"""MLEJob and MLEQueue on real OpenSSH, Slurm and Grid Engine."""

import pytest

from gpusched import Client, InputError, JobFailed
from gpusched.compat import MLEJob, MLEQueue
from tests.queue.support import AWKWARD, wait_for
from tests.support.sshd import ssh_servers
from tests.support.waiting import until

BOTH = ["good.v1.yaml", "bad.yaml"]


def exit_codes(queue):
    with pytest.raises(JobFailed):
        queue.run()
    return [run["exit_code"] for run in queue.queue]


def ssh_settings(servers, **more):
    return {
        "user_name": servers.user,
        "pkey_path": str(servers.key_file),
        "main_server": "127.0.0.1",
        "jump_server": "jump",  # at the port of both hops, so the host is its own jump host
        "ssh_port": servers.target.port,
        "remote_dir": "code * $(touch pwned)",
        **more,
    }


def test_ssh_sends_the_folder_fetches_results_and_deletes_only_its_own(project, lab):
    remote = lab.servers.home / "code * $(touch pwned)"
    remote.mkdir(exist_ok=True)
    (remote / "precious").touch()
    project.write(".gitignore", "*.yaml")
    project.write("my exp/good/1.json", "stale")
    project.write("my exp/earlier", "kept")
    settings = ssh_settings(lab.servers, start_up_copy_dir=True, clean_up_remote_dir=True)
    extra = {"extra_cmd_line_input": {"note": AWKWARD}}
    queue = MLEQueue("ssh-node", "train.py", extra, BOTH, "my exp", 1, 1, ssh_settings=settings)

    assert exit_codes(queue) == [0, 3]

    for stem in ("good", "bad"):
        seen = project.seen(stem, 1, "my exp")
        assert seen["argv"][-1] == AWKWARD
        assert seen["cwd"].startswith(str(remote))
        assert "MINE" not in seen["env"]
    assert (project.folder / "my exp/earlier").read_text() == "kept"
    assert (remote / "precious").exists()
    assert not [*remote.rglob("train.py"), *lab.servers.home.rglob("pwned")]


def test_copied_runs_warn_of_files_that_do_not_come_back(project, lab, capsys):
    settings = ssh_settings(lab.servers, start_up_copy_dir=True, remote_dir="copies")
    project.write("own.py", "open('result', 'w')")
    project.write("shared.yaml", "echo $$ > exp/all.csv")

    assert MLEJob("ssh-node", "own.py", ssh_settings=settings).run() == 0
    assert "without experiment_dir" in capsys.readouterr().err

    MLEQueue("ssh-node", "train.py", {}, "shared.yaml", "exp", 2, ssh_settings=settings).run()
    assert "exp/all.csv (1 in all)" in capsys.readouterr().err


def test_ssh_runs_code_that_is_already_there_and_outlives_the_connection(project, lab, tmp_path):
    remote = tmp_path / "over there"
    remote.mkdir()
    (project.folder / "train.py").rename(remote / "train.py")
    (remote / "slow.yaml").write_text(wait_for("gate"))
    settings = ssh_settings(lab.servers, remote_dir=str(remote), jump_server="")
    job = MLEJob("ssh-node", "train.py", {}, "slow.yaml", "exp", 2, ssh_settings=settings)
    job_id = job.schedule()
    until((remote / "exp/slow/2.json").exists)

    lab.servers.target.stop()
    (remote / "gate").touch()
    lab.servers.target.start()

    assert job.monitor(job_id) == 0
    assert project.seen("slow", 2)["cwd"] == str(remote)
    assert len(Client().show(job_id)["orders"]) == 1


def test_ssh_refuses_a_host_whose_key_has_changed(project, monkeypatch):
    with ssh_servers() as servers:
        (servers.home / ".ssh").mkdir()
        servers.config_file.rename(servers.home / ".ssh/config")
        monkeypatch.setenv("HOME", str(servers.home))
        servers.target.stop()
        servers.target.change_key()
        servers.target.start()
        job = MLEJob("ssh-node", "train.py", ssh_settings=ssh_settings(servers, jump_server=""))
        with pytest.raises(InputError, match=r"ssh_settings: 127\.0\.0\.1: .*key"):
            job.run()


@pytest.mark.parametrize(
    ("resource", "arguments"),
    [
        ("slurm-cluster", {"partition": ["gpu", "urgent"]}),
        ("sge-cluster", {"queue": ["all.q"], "gpu_prefix": "gpu", "exclude_nodes": ["n9"]}),
    ],
)
def test_a_cluster_runs_in_place_without_a_job_name_and_exit_codes_are_read(
    project, monkeypatch, resource, arguments
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "the login node's")
    needs = {"num_logical_cores": 2, "num_gpus": 1, "gpu_type": "a100", "time_per_job": "00:00:05"}
    queue = MLEQueue(resource, "train.py", arguments | needs, BOTH, "exp", max_running_jobs=None)

    assert exit_codes(queue) == [0, 3]

    seen = project.seen("good", 0)
    assert (seen["cwd"], seen["env"]["MINE"]) == (str(project.folder), str(project.folder.parent))
    assert seen["env"]["CUDA_VISIBLE_DEVICES"] in ("0", "1")
    assert "2" in (seen["env"].get("NSLOTS"), seen["env"].get("SLURM_CPUS_PER_TASK"))


def test_slurm_gets_both_digits_of_the_days_and_the_memory(project, lab):
    arguments = {"num_logical_cores": 3, "partition": "closed", "time_per_job": "12:03:30"}
    ids = [
        MLEJob("slurm-cluster", "train.py", arguments | memory).schedule()
        for memory in ({"memory_per_job": 1000}, {"memory_per_cpu": 500})
    ]

    def requests():
        rows = lab.slurm.run("squeue", "--noheader", "--partition=closed", "--format=%l %c %m")
        return len(rows.splitlines()) == 2 and sorted(rows.splitlines())

    assert until(requests) == ["12-03:32:00 3 1000M", "12-03:32:00 3 500M"]
    client = Client()
    for job_id in ids:
        client.cancel(job_id)
    client.wait(*ids)


@pytest.mark.parametrize(("resource", "key"), [("slurm", "partition"), ("sge", "queue")])
def test_a_refused_submission_ends_with_the_clusters_words(project, capsys, resource, key):
    job = MLEJob(f"{resource}-cluster", "train.py", {"num_logical_cores": 1, key: "nowhere"})
    assert job.run() == -1
    assert "nowhere" in capsys.readouterr().err

import subprocess
import sys

from gpusched.compat import JobSubmitter
from tests.queue.support import lines, stand_in_driver


def test_a_script_changes_only_its_import_line(make_stack, tmp_path):
    (tmp_path / "busy").write_text("0")
    stack = make_stack(stand_in_driver(tmp_path / "driver", tmp_path / "busy"))
    script = """if True:
        from gpusched.compat import JobSubmitter
        submitter = JobSubmitter(["echo gpu $CUDA_VISIBLE_DEVICES", "exit 5"])
        submitter.submit_jobs()
        print(submitter.result_dict)
    """

    done = subprocess.run(
        [sys.executable, "-c", script],
        env=stack.env,
        cwd=stack.work,
        capture_output=True,
        text=True,
    )

    assert done.stdout.splitlines() == [
        "sucessful jobs: 1",
        "failed jobs: 1",
        "  exit code 5: exit 5",
        "{'echo gpu $CUDA_VISIBLE_DEVICES': 0, 'exit 5': 5}",
    ], done.stderr
    assert "GPU 0 is in use by another program" in done.stderr
    assert lines(min((stack.work / "log").iterdir()))[-1] == "gpu 0"
    assert not stack.running()


def test_identical_commands_have_a_result_and_a_log_each(project, capsys):
    submitter = JobSubmitter(["mkdir once"] * 3, [0], "logs", True)

    submitter.submit_jobs()

    assert submitter.result_dict == {"mkdir once": 0, "mkdir once #2": 1, "mkdir once #3": 1}
    assert "exit code 0: mkdir once\nfailed jobs: 2" in capsys.readouterr().out
    assert len(list((project.folder / "logs").iterdir())) == 3


def test_no_commands_are_no_failure(capsys):
    JobSubmitter([]).submit_jobs()
    assert capsys.readouterr().out == "sucessful jobs: 0\nfailed jobs: 0\n"

"""States that only a real kubelet or a broken server would give."""

import pytest

from gpusched.plugin import Declined, ProviderError, StopCause
from gpusched.providers.kubernetes import refusals, status
from gpusched.providers.kubernetes.kubectl import ApiError
from gpusched.providers.registry import open_pool
from tests.pools.support import pool, program

FAULT, PREEMPTED = StopCause.JOB_FAULT, StopCause.PREEMPTED
NOW = 3600


def failed(reason, message):
    return {"phase": "Failed", "reason": reason, "message": message}


def container(state, age_s=0, **fields):
    began = f"1970-01-01T00:{59 - age_s // 60:02}:59Z"
    return {"startTime": began, "containerStatuses": [{"name": "job", "state": {state: fields}}]}


@pytest.mark.parametrize(
    ("pod_status", "state", "cause", "words"),
    [
        ({"phase": "Pending"}, "booting", None, "pulling its image"),
        (container("waiting", 900, reason="ContainerCreating"), "booting", None, "pulling"),
        (
            container("waiting", reason="ErrImagePull", message="timeout"),
            "booting",
            None,
            "timeout",
        ),
        (container("waiting", 600, reason="ImagePullBackOff"), "failed", FAULT, "cannot pull"),
        (container("waiting", reason="InvalidImageName"), "failed", FAULT, "InvalidImageName"),
        (
            container("waiting", 600, reason="CreateContainerConfigError", message="runAsNonRoot"),
            *("failed", FAULT, "cannot start the pod"),
        ),
        (
            container("terminated", exitCode=128, message='"sh": executable file not found'),
            *("failed", FAULT, "cannot run sh"),
        ),
        (container("terminated", exitCode=137, reason="Error"), "failed", None, "137"),
        (failed("Evicted", "The node was low on resource: memory"), "stopped", PREEMPTED, "low on"),
        (
            failed("Evicted", "Pod ephemeral local storage usage exceeds the total limit"),
            *("failed", FAULT, "storage"),
        ),
        (failed("Terminated", "imminent node shutdown"), "stopped", PREEMPTED, "shutdown"),
        (failed("DeadlineExceeded", "too long"), "failed", FAULT, "DeadlineExceeded"),
        (failed("UnexpectedAdmissionError", "no healthy devices"), "failed", None, "healthy"),
    ],
)
def test_a_status_has_its_outcome(pod_status, state, cause, words):
    reading = status.read({"metadata": {}, "spec": {"nodeName": "a"}, "status": pod_status}, NOW)
    assert (reading.state, reading.stop_cause) == (state, cause)
    assert words in reading.detail


def test_a_deleted_pod_is_not_gone_while_it_may_still_run():
    pod = {"metadata": {"deletionTimestamp": "x"}, "spec": {"nodeName": "a"}}
    assert status.read({**pod, "status": container("running")}, NOW).state == "stopped"
    assert status.read({**pod, "status": {"phase": "Failed"}}, NOW).state == "gone"


@pytest.mark.parametrize(
    "error",
    [
        ApiError("InternalError", "etcdserver: request timed out"),
        ApiError("Timeout", "request did not complete"),
        ApiError("AlreadyExists", 'pods "gs-a" already exists'),
        ProviderError("kubectl: unexpected EOF"),
    ],
)
def test_a_create_that_may_have_worked_is_not_declined(error):
    assert not isinstance(refusals.classify(error, 1), Declined)


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        "echo 'Error from server (NotFound): the server could not find it' >&2; exit 1",
        "echo '<html>Sign in</html>'",
        "echo '{}'",
    ],
)
def test_a_strange_answer_proves_nothing(tmp_path, answer):
    program(tmp_path / "kubectl", answer)
    fields = {"context": "a", "namespace": "b", "kubectl": str(tmp_path / "kubectl")}
    lab = open_pool("lab", pool(type="kubernetes", **fields))
    for call in (lab.machines, lambda: lab.machine("gs-a"), lambda: lab.terminate("gs-a")):
        with pytest.raises(ProviderError):
            call()


def test_in_cluster_outside_a_pod_is_explained(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    lab = open_pool("lab", pool(type="kubernetes", namespace="a", in_cluster=True, kubectl="false"))
    with pytest.raises(Declined, match="no service account is mounted"):
        lab.machines()


def test_the_keys_that_a_kubeconfig_refers_to_count_as_credentials(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("users: [{user: {client-key: ada.key}}, {user: {tokenFile: /t}}]")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/a:{tmp_path}/absent")
    files = pool(type="kubernetes", context="a", namespace="b").key_files()
    assert files == [f"{tmp_path}/a", f"{tmp_path}/ada.key", "/t", f"{tmp_path}/absent"]

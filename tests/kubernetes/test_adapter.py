"""The adapter and its transport against the test cluster, with only the manifest's rights."""

import os
from dataclasses import replace

import pytest

from gpusched.plugin import AuthError, Gang, InvalidRequest, OfferUnavailable, ProviderError
from gpusched.plugin.testing import Held, ProviderContract, Subject, finish, purchase_of, start
from gpusched.remote.errors import Unreachable
from tests.pools.support import Sleeper, reaches
from tests.support.kubernetes import H100, L4, NAMESPACE, PODS
from tests.support.servers import free_port
from tests.support.waiting import until


def offer_of(lab, gpu):
    return next(offer for offer in lab.offers([]).offers if offer.gpu == gpu)


def buy(lab, gpu=H100, **job):
    return Held.buy(lab, purchase_of(offer_of(lab, gpu), **job))


class TestContract(ProviderContract):
    @pytest.fixture
    def subject(self, cluster, open_lab, tmp_path):
        lab = open_lab(
            pod={"spec": {"volumes": [{"name": "test", "hostPath": {"path": str(tmp_path)}}]}},
            container={"volumeMounts": [{"name": "test", "mountPath": str(tmp_path)}]},
        )
        return Subject(lab, count_machines=lambda: len(cluster.pods()))

    def test_terminate_ends_a_running_command(self, held, tmp_path):
        sleeper = Sleeper()  # process ids differ inside a pod
        start(held.host(tmp_path), tmp_path, sleeper.command)
        until(sleeper.processes, what=held.now)
        held.end()
        assert not sleeper.processes()


def test_each_model_has_as_many_slots_as_gpus(open_lab):
    def slots(**fields):
        return [(each.gpu, each.gpu_count) for each in open_lab(**fields).offers([]).offers]

    assert slots(slots=3) == [(None, 0)] * 3 + [(L4, None)] * 2 + [(H100, None)] * 2
    assert slots(slots=1, node_selector={"nvidia.com/gpu.product": H100})[1:] == [(H100, None)]
    assert slots(slots=1, gpu_label="team/card", gpus="b200")[1:] == [("b200", None)]
    assert slots(slots=1, gpu_label="team/card")[1:] == [(None, None)]


def test_the_pod_has_what_the_pool_and_the_job_ask_for(cluster, open_lab):
    lab = open_lab(
        queue="research",
        image_pull_secrets="registry",
        shared_memory_gb=2,
        tolerations=[{"key": "spot", "operator": "Exists"}],
        pod={"metadata": {"labels": {"team": "vision"}}, "spec": {"restartPolicy": "Always"}},
        container={"resources": {"requests": {"cpu": "4", "ephemeral-storage": "1G"}}},
    )
    purchase = purchase_of(offer_of(lab, H100), image="a/b:1", gpu_count=2, cpus=1.5, memory_gb=8)
    gang = Gang(rank=1, labels=["gs-first", purchase.label], first_machine_id="gs-first")
    machine = reaches(Held.buy(lab, replace(purchase, gang=gang)), "running")

    (pod,) = cluster.pods()
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    assert (spec["nodeName"], spec["restartPolicy"], container["image"]) == (
        "big",
        "Never",
        "a/b:1",
    )
    assert machine.private_address == pod["status"]["podIP"]
    assert container["resources"] == {
        "limits": {"memory": "8Gi", "nvidia.com/gpu": "2"},
        "requests": {
            "cpu": "1500m",
            "ephemeral-storage": "1G",
            "memory": "8Gi",
            "nvidia.com/gpu": "2",
        },
    }
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert {"name": "gpusched-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in spec[
        "volumes"
    ]
    assert {"key": "spot", "operator": "Exists"} in spec["tolerations"]
    assert spec["automountServiceAccountToken"] is False
    assert spec["activeDeadlineSeconds"] > purchase.end_within_s + 12 * 3600
    assert pod["metadata"]["labels"].items() >= {
        ("team", "vision"),
        ("kueue.x-k8s.io/queue-name", "research"),
        ("kueue.x-k8s.io/pod-group-name", "gs-first"),
    }
    assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"


def test_a_job_without_gpus_keeps_off_the_gpu_nodes(cluster, open_lab):
    reaches(buy(open_lab(), gpu_count=0), "running")
    (pod,) = cluster.pods()
    assert pod["spec"]["nodeName"] == "plain"
    assert pod["spec"]["containers"][0]["env"] == [
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    ]


def test_a_pod_that_kueue_holds_is_queued_and_a_finalizer_does_not_keep_it(cluster, open_lab):
    gates = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    lab = open_lab(pod={"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}, "spec": gates})
    held = buy(lab)
    try:
        machine = held.now()
        assert (machine.state, machine.access) == ("queued", None)
        assert machine.detail == "the pod waits for a node: it is held by kueue.x-k8s.io/admission"
        assert lab.terminate(held.id)
    finally:
        cluster.api("PATCH", f"{PODS}/{held.id}", {"metadata": {"finalizers": None}})


def test_exec_passes_on_bytes_and_exit_codes(cluster, open_lab, tmp_path, monkeypatch):
    shell, data = buy(open_lab()).host(tmp_path).shell, os.urandom(5 << 20)
    done = shell.run("cat; printf 'one\\ntwo' >&2; exit 1", stdin=data, timeout_s=60)
    assert (done.code, done.stdout == data, done.stderr) == (1, True, "one\ntwo")
    assert shell.run("exit 213", timeout_s=60).code != 0
    assert shell.run(":", timeout_s=60).stderr == ""

    monkeypatch.setattr(cluster.kubelet, "drops_streams", True)
    with pytest.raises(Unreachable):
        shell.run("echo half", timeout_s=60)


def test_a_pod_ends_itself_only_when_it_is_idle_and_holds_no_results(cluster, open_lab, tmp_path):
    lab = open_lab()
    finished = buy(lab, start_within_s=8)
    host = finished.host(tmp_path)
    start(host, tmp_path, "true")
    finish(host)
    busy = buy(lab, start_within_s=8)
    with busy.host(tmp_path).shell.stream("cat"):  # as during a long upload
        unused = buy(lab, L4, start_within_s=10)
        assert "no worker came" in reaches(unused, "failed").detail
        assert (finished.now().state, busy.now().state) == ("running", "running")
    assert lab.terminate(unused.id)
    # The run has left no process that would keep its pod beyond keep_results.
    inside = cluster.kubelet.containers[finished.id].first
    assert len(inside.children(recursive=True)) <= 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pod": {"spec": {"nodeSelektor": {}}}}, 'unknown field "spec.nodeSelektor"'),
        ({"tolerations": [{"operator": "Maybe"}]}, "tolerations"),
    ],
)
def test_a_pod_that_the_server_refuses_is_declined(cluster, open_lab, fields, words):
    with pytest.raises(InvalidRequest, match=words):
        buy(open_lab(**fields))
    assert not cluster.pods()


def test_a_job_that_is_larger_than_the_quota_does_not_wait(cluster, open_lab):
    with cluster.gpu_quota(limit=1, used=0), pytest.raises(InvalidRequest, match="whole quota"):
        buy(open_lab(), gpu_count=2)


def test_missing_rights_are_named(cluster, open_lab, tmp_path):
    accounts = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"
    cluster.api("POST", accounts, {"metadata": {"name": "nobody"}})
    file = cluster.write_kubeconfig(tmp_path / "config", cluster.token_of("nobody"))
    lab = open_lab(kubeconfig=file, slots=1)

    scan = lab.offers([])
    assert [offer.gpu_count for offer in scan.offers] == [0, None]
    assert "may not list nodes" in scan.notes[0]
    with pytest.raises(AuthError, match=r"create pods, get pods, .* create pods/exec"):
        lab.check()
    with pytest.raises(AuthError, match="cannot create resource"):
        lab.create(purchase_of(scan.offers[1]))
    with pytest.raises(ProviderError, match="cannot get resource"):
        lab.machine("gs-any")


def test_a_bad_login_is_named_and_never_shown(cluster, open_lab, tmp_path):
    secret, purchase = "a-token-that-has-expired", purchase_of(offer_of(open_lab(), H100))
    expired = cluster.write_kubeconfig(tmp_path / "expired", secret)
    down = cluster.write_kubeconfig(tmp_path / "down", secret, f"https://127.0.0.1:{free_port()}")
    (tmp_path / "broken").write_text(f"users: {secret}\n")
    for fields, kind, words in [
        ({"kubeconfig": expired}, AuthError, "must be logged in"),
        ({"kubeconfig": str(tmp_path / "broken")}, AuthError, "error loading config file"),
        ({"kubeconfig": str(tmp_path / "absent")}, AuthError, "no such file"),
        ({"context": "other"}, AuthError, "other"),
        ({"kubectl": "no-kubectl"}, AuthError, "no-kubectl is not installed"),
        ({"kubeconfig": down}, OfferUnavailable, "was refused"),
    ]:
        with pytest.raises(kind, match=words) as raised:
            open_lab(**fields).create(purchase)
        assert secret not in str(raised.value)
        with pytest.raises(ProviderError):  # and never "gone"
            open_lab(**fields).terminate(purchase.label)

"""Whole jobs on the test cluster, through real workers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gpusched.supervisor import module_command
from tests.pools.support import AWKWARD, Sleeper, program
from tests.support.kubelet import MISSING_IMAGE
from tests.support.kubernetes import H100, NAMESPACE
from tests.support.waiting import until

TRAIN = Path(__file__).parents[2] / "examples/spirals/train.py"


def says(stack, job_id, words):
    return stack.until(job_id, lambda job: words in (job["reason"] or ""))


def only_pod(cluster):
    (pod,) = cluster.pods()
    return pod["metadata"]["name"]


def test_the_main_job_is_evicted_and_resumes_from_its_checkpoint(cluster, lab_stack, tmp_path):
    stack = lab_stack()
    shutil.copy(TRAIN, stack.work)
    stack.start()
    job_id = stack.add(
        '[ "$GPUSCHED_ATTEMPT" = 2 ] || { python3 train.py --epochs 3; sleep 200; }\n'
        "python3 train.py --epochs 6",
        gpu="H100",
        inputs=["train.py"],
        outputs=["out"],
        checkpoint="checkpoint",
        checkpoint_marker="state.json",
        checkpoint_every="1h",  # so only the eviction's grace period can save it
    )
    until(lambda: "weights" in stack.log(job_id), what=stack.logs)
    cluster.evict(only_pod(cluster))
    job = stack.ended(job_id)

    assert (job["status"], len(job["orders"])) == ("completed", 2), job
    assert [order["gpu"] for order in job["orders"]] == [H100, H100]
    (preempted,) = (event for event in job["events"] if event["kind"] == "preempted")
    assert "EvictionByEvictionAPI" in preempted["message"]
    assert "resuming after epoch 3" in stack.log(job_id)
    assert not cluster.pods()
    stack.cli("fetch", job_id, tmp_path / "fetched")
    subprocess.run([sys.executable, TRAIN, "--epochs=6"], cwd=tmp_path, check=True)
    weights = "out/weights.json"
    assert (tmp_path / "fetched" / weights).read_text() == (tmp_path / weights).read_text()


def test_a_job_has_its_image_and_mounts_and_can_be_entered_and_cancelled(cluster, lab_stack):
    stack, sleeper = lab_stack(), Sleeper()
    (stack.work / "data").mkdir()
    (stack.work / "data/words").write_text("from home")
    job = {
        "command": f"cat /data/words; env; echo begun; {sleeper.command}",
        "image": "team/trainer:2",
        "inputs": ["data"],
        "mounts": {"/data": "data"},
        "env": {"ODD": AWKWARD},
    }
    (stack.work / "job.json").write_text(json.dumps(job))
    worker = stack.start()
    added = stack.cli("add", "job.json", "--json")
    job_id = json.loads(added.stdout)["id"]
    assert "ignored" not in added.stdout + added.stderr
    until(lambda: "begun" in stack.log(job_id), what=stack.logs)
    log = stack.log(job_id)
    assert "from home" in log and "FROM_IMAGE=yes" in log
    assert "KUBE" not in log and cluster.token not in log

    entered = stack.cli("ssh", job_id, "--", 'cat data/words; echo "$ODD"; exit 3', code=3)
    assert (entered.stdout, entered.stderr) == (f"from home{AWKWARD}\n", "")

    worker.kill()
    worker.wait()
    stack.client.cancel(job_id)
    stack.start()
    assert stack.ended(job_id)["status"] == "cancelled"
    until(lambda: not cluster.pods(), what=cluster.pods)
    assert not sleeper.processes()


def test_a_worker_that_dies_as_it_creates_the_pod_leaves_no_second_one(
    cluster, lab_stack, tmp_path
):
    kubectl, creates = tmp_path / "kubectl", tmp_path / "creates"
    program(
        kubectl,
        f'case "$*" in *" create "*) ;; *) exec {cluster.kubectl} "$@" ;; esac\n'
        f'{cluster.kubectl} "$@" >/dev/null; echo >>{creates}; sleep 100',
    )
    stack = lab_stack(cluster.pool(kubectl=str(kubectl)))
    worker, job_id = stack.start(), stack.add("echo ran")
    until(creates.exists, what=stack.logs)
    worker.kill()
    worker.wait()
    stack.start()

    assert stack.ended(job_id)["status"] == "completed"
    assert (stack.log(job_id).count("ran"), creates.read_text()) == (1, "\n")
    assert not cluster.pods()


def test_each_mishap_has_its_outcome_and_reason(cluster, lab_stack):
    stack = lab_stack()
    stack.start()
    too_big = stack.add(gpu="L4", gpu_count=2)
    no_image = stack.add(gpu_count=0, image=MISSING_IMAGE)
    too_old = stack.add(gpu="L4", placement={"min_compute_capability": 9})
    hungry = stack.add("echo begun; sleep 200", gpu="H100", memory_gb=1, outputs=["out"])

    says(stack, too_big, "Insufficient nvidia.com/gpu")
    says(stack, too_old, "compute capability is 8.9")
    job = stack.ended(no_image)
    assert (job["status"], job["orders"][0]["gpu"]) == ("failed", None)
    assert (
        f"cannot pull the image: ErrImagePull: failed to resolve {MISSING_IMAGE}" in job["reason"]
    )

    until(lambda: "begun" in stack.log(hungry), what=stack.logs)
    (name,) = cluster.kubelet.containers
    cluster.kubelet.kill(name, "OOMKilled")
    job = stack.ended(hungry)
    assert (job["status"], len(job["orders"])) == ("failed", 1)
    assert "ran out of memory; raise memory_gb" in job["reason"]

    stack.client.cancel(too_big)
    assert stack.ended(too_big)["status"] == "cancelled"
    until(lambda: not cluster.pods(), what=cluster.pods)


def test_a_job_waits_while_the_quota_is_in_use(cluster, lab_stack):
    stack = lab_stack(cooldown=2)
    stack.start()
    with cluster.gpu_quota(limit=2, used=2):
        job_id = stack.add(gpu="H100")
        says(stack, job_id, "the namespace's quota is in use: exceeded quota: team")
        assert not cluster.pods()
    assert stack.ended(job_id)["status"] == "completed"


def test_doctor_checks_the_pool_and_credentials_are_not_uploaded(cluster, lab_stack):
    stack = lab_stack()
    said = stack.cli("doctor", "--json", code=None).stdout
    assert f"GPUs: {H100}, nvidia-l4; may run pods in {NAMESPACE}" in said
    assert cluster.token not in said

    (stack.work / "notes.txt").write_text(f"the token is {cluster.token}")
    refused = stack.cli("add", "--inputs", "notes.txt", "--", "true", code=None)
    assert refused.returncode and f"the credentials of {cluster.kubeconfig}" in refused.stderr
    assert cluster.token not in refused.stderr


def test_workers_in_a_pod_use_its_service_account(cluster, lab_stack):
    table = {"type": "kubernetes", "namespace": NAMESPACE, "kubectl": cluster.kubectl}
    stack = lab_stack({**table, "in_cluster": True})
    job_id = stack.add("echo inside")
    # What Kubernetes gives to a pod, in a /run that only these workers see.
    as_a_pod = f"""
        folder=/var/run/secrets/kubernetes.io/serviceaccount
        mount -t tmpfs tmpfs /run && mkdir -p $folder && cp {cluster.certificate} $folder/ca.crt &&
        printf %s {cluster.token} >$folder/token && printf gpusched >$folder/namespace && exec "$@"
    """
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    workers = module_command("workers", "embedded")
    stack.spawn("unshare", "--mount", "sh", "-c", as_a_pod, "sh", *workers, env=env)

    assert stack.ended(job_id, 120)["status"] == "completed"
    assert "inside" in stack.log(job_id)


MEET = """
import os, socket, time
rank, port = int(os.environ["GPUSCHED_NODE_RANK"]), int(os.environ["MASTER_PORT"])
first = os.environ["MASTER_ADDR"], port
if rank == 0:
    link, _ = socket.create_server(first).accept()
    os.mkdir("out")
    with open("out/met", "w") as met:
        print(link.makefile().read(), os.environ["HOSTNAME"], file=met)
        print(os.environ["GPUSCHED_NODE_IPS"], file=met)
else:
    while (link := socket.socket()).connect_ex(first):
        time.sleep(0.1)
    link.sendall(os.environ["HOSTNAME"].encode())
"""


def test_two_nodes_meet(cluster, lab_stack, tmp_path):
    stack = lab_stack()
    (stack.work / "meet.py").write_text(MEET)
    stack.start()
    job_id = stack.add("python3 meet.py", nodes=2, gpu="L4", inputs=["meet.py"], outputs=["out"])

    job = stack.ended(job_id, 120)
    assert job["status"] == "completed", job
    stack.cli("fetch", job_id, tmp_path / "fetched")
    pods, addresses = (tmp_path / "fetched/out/met").read_text().split("\n", 1)
    assert len(set(pods.split())) == len(set(re.findall(r"127\.0\.1\.\d+", addresses))) == 2
    until(lambda: not cluster.pods(), what=cluster.pods)

"""The Pod that a purchase becomes."""

import math
from typing import Any

from gpusched.providers.base import Purchase
from gpusched.providers.kubernetes import KubernetesPool
from gpusched.providers.kubernetes.kubectl import Json

CONTAINER = "job"
ROOT = "/gpusched"  # a volume, since the image's user may be unable to write anywhere else
POOL_LABEL = "gpusched/pool"
_KUEUE = "kueue.x-k8s.io"
_DEADLINE_MARGIN_S = 6 * 3600  # for transfers, which do not count as run time

# The container's first process. It collects orphans, and exits once it has been alone for too
# long: a running job, a transfer and a user's shell are all processes. It outlasts SIGTERM, so
# that a worker can use an eviction's grace period to fetch the newest checkpoint.
_FIRST_PROCESS = """\
trap '' TERM
claim=$1 limit_s=$2 after_start_s=$3 alone_s=0
while [ "$alone_s" -lt "$limit_s" ]; do
    sleep 1 || exit
    [ ! -e "$claim" ] || limit_s=$after_start_s
    set -- /proc/[0-9]*
    if [ $# -gt 1 ]; then alone_s=0; else alone_s=$((alone_s + 1)); fi
done"""


def pool_label(name: str) -> str:
    """Unlike a pool's name, a label must end with a letter or a digit."""
    return name.rstrip("-_")


def pod_for(purchase: Purchase, pool: KubernetesPool) -> Json:
    """The pool's `pod` and `container` change the defaults, but not what the job depends on."""
    defaults = {
        "metadata": {
            "annotations": {
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                "karpenter.sh/do-not-disrupt": "true",
            }
        },
        "spec": {"automountServiceAccountToken": False, "enableServiceLinks": False},
    }
    required = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": _metadata(purchase, pool),
        "spec": _spec(purchase, pool),
    }
    pod: Json = _merged(_merged(defaults, pool.pod), required)
    return pod


def _metadata(purchase: Purchase, pool: KubernetesPool) -> Json:
    annotations = {}
    labels = {
        "app.kubernetes.io/managed-by": "gpusched",
        POOL_LABEL: pool_label(purchase.offer.provider),
    }
    if pool.queue:
        labels[f"{_KUEUE}/queue-name"] = pool.queue
    if pool.queue and purchase.gang:
        labels[f"{_KUEUE}/pod-group-name"] = purchase.gang.labels[0]
        annotations[f"{_KUEUE}/pod-group-total-count"] = str(len(purchase.gang.labels))
        annotations[f"{_KUEUE}/retriable-in-group"] = "false"  # or it waits for a replacement
    return {"name": purchase.label, "labels": labels, "annotations": annotations}


def _spec(purchase: Purchase, pool: KubernetesPool) -> Json:
    shared_memory = {"medium": "Memory"}
    if pool.shared_memory_gb:
        shared_memory["sizeLimit"] = _mebibytes(pool.shared_memory_gb)
    spec: Json = {
        "restartPolicy": "Never",
        "shareProcessNamespace": False,
        "containers": [_merged(pool.container, _container(purchase, pool))],
        "volumes": [
            {"name": "gpusched", "emptyDir": {}},
            {"name": "gpusched-shm", "emptyDir": shared_memory},
        ],
        "nodeSelector": dict(pool.node_selector),
        "tolerations": list(pool.tolerations),
        "imagePullSecrets": [{"name": name} for name in pool.image_pull_secrets],
    }
    if purchase.spec.gpu_count:
        spec["nodeSelector"] |= purchase.offer.details
        taint = {"key": pool.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        spec["tolerations"].append(taint)
    if purchase.end_within_s is not None:  # for when a stray process keeps the pod from ending
        waits_s = purchase.start_within_s + _after_start_s(purchase, pool)
        deadline_s = math.ceil(purchase.end_within_s + waits_s + _DEADLINE_MARGIN_S)
        spec["activeDeadlineSeconds"] = min(deadline_s, 2**31 - 1)
    return spec


def _container(purchase: Purchase, pool: KubernetesPool) -> Json:
    spec = purchase.spec
    requests, limits = {}, {}
    if spec.gpu_count:
        limits[pool.gpu_resource] = str(spec.gpu_count)
    if spec.cpus:
        requests["cpu"] = f"{math.ceil(spec.cpus * 1000)}m"
    if spec.memory_gb:
        requests["memory"] = limits["memory"] = _mebibytes(spec.memory_gb)
    if "disk_gb" in spec.model_fields_set:
        requests["ephemeral-storage"] = f"{math.ceil(spec.disk_gb * 1000)}M"
    waits = (purchase.start_within_s, _after_start_s(purchase, pool))
    script = _FIRST_PROCESS.replace("$", "$$")  # Kubernetes expands $(NAME) and $$
    return {
        "name": CONTAINER,
        "image": spec.image,
        "command": ["sh", "-c", script, "gpusched"],
        "args": [f"{ROOT}/{purchase.label}/claim", *(str(math.ceil(each)) for each in waits)],
        # CUDA images set it to "all", which would show the GPUs of other pods.
        "env": [] if spec.gpu_count else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [
            {"name": "gpusched", "mountPath": ROOT},
            {"name": "gpusched-shm", "mountPath": "/dev/shm"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _after_start_s(purchase: Purchase, pool: KubernetesPool) -> float:
    return purchase.start_within_s + purchase.spec.keep_on_failure + pool.keep_results


def _mebibytes(gigabytes: float) -> str:
    return f"{math.ceil(gigabytes * 1024)}Mi"


def _merged(base: Any, over: Any) -> Any:
    """Tables are merged and lists are joined. Otherwise `over` wins."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    if isinstance(base, list) and isinstance(over, list):
        return over + base
    return over

"""Which GPU models a cluster has, according to its nodes' labels."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpusched.providers.kubernetes import KubernetesPool
from gpusched.providers.kubernetes.kubectl import Json

GPU_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
)


class Model(NamedTuple):
    """A node label and its value. Both are empty for GPUs of an unknown model."""

    label: str = ""
    name: str = ""


def count_gpus(nodes: Iterable[Json], pool: KubernetesPool) -> Counter[Model]:
    """Busy GPUs count too, but not those of a node that is cordoned or not the pool's."""
    counts: Counter[Model] = Counter()
    for node in nodes:
        labels = node["metadata"].get("labels", {})
        amount = node.get("status", {}).get("allocatable", {}).get(pool.gpu_resource, "0")
        is_open = not node.get("spec", {}).get("unschedulable")
        if is_open and pool.node_selector.items() <= labels.items() and amount.isdigit():
            keys = [pool.gpu_label] if pool.gpu_label else GPU_LABELS
            model = next((Model(key, labels[key]) for key in keys if labels.get(key)), Model())
            counts[model] += int(amount)
    return +counts

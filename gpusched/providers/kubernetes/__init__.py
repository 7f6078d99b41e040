"""A namespace of a Kubernetes cluster, in which each job gets a pod."""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from gpusched.discovery.plugins import Capabilities, Plugin
from gpusched.spec.fields import Seconds
from gpusched.spec.pools import MAX_SLOTS, Line, Lines, PoolConfig, Positive, as_list, matching

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext

_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
Namespace = Annotated[str, matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name")]
LabelKey = Annotated[str, matching(rf"([a-z0-9.-]{{1,253}}/)?{_WORD}", "a label's key")]
LabelValue = Annotated[str, matching(_WORD, "a label's value, such as NVIDIA-L4")]
Table = dict[str, JsonValue]


class KubernetesPool(PoolConfig):
    type: Literal["kubernetes"] = "kubernetes"
    kubeconfig: Line | None = None
    context: Line | None = None
    in_cluster: bool = False
    namespace: Namespace
    kubectl: Line = "kubectl"

    slots: int = Field(10, ge=1, le=MAX_SLOTS)  # for each GPU model
    usd_per_hour: Decimal = Field(Decimal(0), ge=0)  # for each pod
    gpu_resource: LabelKey = "nvidia.com/gpu"
    gpu_label: LabelKey | None = None
    gpus: Annotated[tuple[LabelValue, ...], BeforeValidator(as_list)] = ()  # values of gpu_label

    node_selector: dict[LabelKey, LabelValue] = Field(default_factory=dict)
    tolerations: tuple[Table, ...] = ()
    image_pull_secrets: Lines = ()
    shared_memory_gb: Positive | None = None
    queue: LabelValue | None = None  # Kueue's LocalQueue
    keep_results: Seconds = 12 * 3600
    pod: Table = Field(default_factory=dict)  # more fields of the Pod
    container: Table = Field(default_factory=dict)  # and of its container

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.in_cluster and (self.context or self.kubeconfig):
            raise ValueError(
                "in_cluster uses the service account: leave out context and kubeconfig"
            )
        # The current context can change at any time, and running pods would then seem to be gone.
        if not (self.in_cluster or self.context):
            raise ValueError(
                "set context (see `kubectl config get-contexts`), or in_cluster = true"
            )
        if self.gpus and not self.gpu_label:
            raise ValueError("gpus needs gpu_label, the node label that has these values")
        if fixed := sorted(self.container.keys() & {"name", "image", "command", "args"}):
            raise ValueError(f"container cannot set {fixed[0]}, which comes from the job")
        if unknown := sorted(self.pod.keys() - {"metadata", "spec"}):
            raise ValueError(f"pod takes the tables metadata and spec, not {unknown[0]}")
        return self

    def key_files(self) -> list[str | None]:
        from gpusched.providers.kubernetes.credentials import credential_files

        return [*credential_files(self)]


def _adapter(config: KubernetesPool, context: "ProviderContext") -> "Provider":
    from gpusched.providers.kubernetes.adapter import Kubernetes

    return Kubernetes(config, context)


PLUGIN = Plugin(
    name="kubernetes",
    config=KubernetesPool,
    adapter=_adapter,
    capabilities=Capabilities(rents=False, bills_while_booting=False, pool_runs_images=True),
    order=40,
)

"""Kubernetes as a pool. A machine is one pod, whose name and id are its order's label."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from gpusched.placement import gpus
from gpusched.placement.offer import Offer
from gpusched.providers.base import (
    AuthError,
    CreateResult,
    InvalidRequest,
    Machine,
    OfferQuery,
    Provider,
    ProviderContext,
    ProviderError,
    Purchase,
    ScanResult,
    fingerprint,
)
from gpusched.providers.kubernetes import PLUGIN, KubernetesPool, manifest, refusals, status
from gpusched.providers.kubernetes.kubectl import ApiError, Json, Kubectl
from gpusched.providers.kubernetes.nodes import Model, count_gpus
from gpusched.providers.pool_base import CALL_TIMEOUT_S
from gpusched.remote.access import Access, PluginTarget
from gpusched.text import plain

RIGHTS = (
    *(("create", ""), ("get", ""), ("list", ""), ("delete", "")),
    *(("get", "exec"), ("create", "exec")),
)  # verbs on pods and on their subresources
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_LONGEST_DETAIL = 400


class Kubernetes(Provider):
    capabilities = PLUGIN.capabilities

    def __init__(self, pool: KubernetesPool, context: ProviderContext) -> None:
        self.name, self._pool, self._context = context.name, pool, context
        self.account = fingerprint(f"{pool.context or ''} {pool.namespace}")
        self._pods = f"/api/v1/namespaces/{pool.namespace}/pods"
        self._kubectl = Kubectl(
            program=pool.kubectl,
            kubeconfig=pool.kubeconfig or "",
            context=pool.context or "",
            namespace=pool.namespace,
        )

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """Slots for each GPU model, and for jobs without GPUs. The cluster decides what is free."""
        slots, notes = self._gpu_slots()
        offers = [self._offer(None, number) for number in range(self._pool.slots)]
        for model, count in sorted(slots.items()):
            offers += [self._offer(model, number) for number in range(count)]
        return ScanResult(offers, notes)

    def _gpu_slots(self) -> tuple[Mapping[Model, int], list[str]]:
        pool = self._pool
        if pool.gpu_label and pool.gpus:
            return {Model(pool.gpu_label, name): pool.slots for name in pool.gpus}, []
        try:
            nodes = self._call("get", "/api/v1/nodes?resourceVersion=0")
        except ApiError as error:
            if error.reason != "Forbidden":
                raise
            note = "may not list nodes, so the GPU models are unknown; set gpu_label and gpus"
            return {Model(): pool.slots}, [note]
        with _understood():
            counts = count_gpus(nodes["items"], pool)
        notes = [] if counts else [f"no node has {pool.gpu_resource}; set gpu_label and gpus"]
        # With no more slots than GPUs, further jobs go to another model instead of queueing.
        return {model: min(count, pool.slots) for model, count in counts.items()}, notes

    def _offer(self, model: Model | None, number: int) -> Offer:
        """`details` is the node selector of the model."""
        gpu = model.name if model and model.name else None
        kind = "cpu" if model is None else f"{model.label}={gpu}" if gpu else "gpu"
        slot = f"{kind}/{number + 1}"
        return Offer(
            provider=self.name,
            id=slot,
            rental=False,
            gpu=gpu,
            gpu_count=0 if model is None else None,
            vram_gb=gpus.nominal_vram_gb(gpu),
            rent_usd_per_hour=self._pool.usd_per_hour,
            claims=(slot,),
            network=self.name,
            pulls_image=True,
            details={model.label: gpu} if model and gpu else {},
        )

    def create(self, purchase: Purchase) -> CreateResult:
        body = manifest.pod_for(purchase, self._pool)
        try:
            pod = self._call("create", f"{self._pods}?fieldValidation=Strict", body)
        except ProviderError as error:
            raise refusals.classify(error, self._context.scan_interval_s) from None
        return CreateResult(purchase.label, self._machine(pod))

    def machines(self) -> list[Machine]:
        selector = f"{manifest.POOL_LABEL}={manifest.pool_label(self.name)}"
        listing = self._call("get", f"{self._pods}?labelSelector={selector}")
        with _understood():
            return [self._machine(pod) for pod in listing["items"]]

    def machine(self, machine_id: str) -> Machine:
        if (pod := self._on_pod("get", machine_id)) is not None:
            return self._machine(pod)
        return Machine(id=machine_id, state="gone", billing="none", detail="the pod was deleted")

    def terminate(self, machine_id: str) -> bool:
        # With no grace at all, the pod would be forgotten before its processes have ended.
        pod = self._on_pod("delete", machine_id, "?gracePeriodSeconds=1")
        return pod is None or self._machine(pod).state == "gone"

    def check(self) -> list[str]:
        if missing := [right for right in RIGHTS if not self._may(*right)]:
            rights = ", ".join(f"{verb} pods/{part}".rstrip("/") for verb, part in missing)
            raise AuthError(
                f"these rights are missing in the namespace {self._pool.namespace}: {rights}"
            )
        models = sorted({offer.gpu for offer in self.offers([]).offers if offer.gpu})
        found = [f"GPUs: {', '.join(models)}"] if models else []
        return [*found, f"may run pods in {self._pool.namespace}"]

    def _may(self, verb: str, subresource: str) -> bool:
        wanted = {"verb": verb, "resource": "pods", "subresource": subresource}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {"namespace": self._pool.namespace, **wanted}},
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        with _understood():
            return bool(self._call("create", path, review)["status"]["allowed"])

    def _call(self, verb: str, path: str, body: Json | None = None) -> Json:
        timeout_s = max(self._context.timeout_s, CALL_TIMEOUT_S)  # a login helper may be slow
        return self._kubectl.call(verb, path, timeout_s, body)

    def _on_pod(self, verb: str, name: str, query: str = "") -> Json | None:
        """None only if the API server says so of this very pod: a proxy's 404 proves nothing."""
        if not _NAME.fullmatch(name):
            raise InvalidRequest(f"{name!r} is not the name of a pod")
        try:
            return self._call(verb, f"{self._pods}/{name}{query}")
        except ApiError as error:
            if error.reason == "NotFound" and f'pods "{name}" not found' in str(error):
                return None
            raise

    def _machine(self, pod: Json) -> Machine:
        with _understood():
            name, reading = pod["metadata"]["name"], status.read(pod, time.time())
            address = pod.get("status", {}).get("podIP")
        is_up = reading.state == "running"
        target = PluginTarget(
            transport="kubernetes", options={"pod": name, **asdict(self._kubectl)}
        )
        return Machine(
            id=name,
            label=name,
            state=reading.state,
            billing="full" if is_up else "none",
            access=Access(plugin=target, root=manifest.ROOT, in_image=True) if is_up else None,
            private_address=address,
            detail=plain(reading.detail)[:_LONGEST_DETAIL],
            stop_cause=reading.stop_cause,
        )


@contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ProviderError(f"the cluster's answer has an unexpected form ({error!r})") from None

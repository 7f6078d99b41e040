"""A real etcd, API server and scheduler on loopback, with the stand-in kubelet."""

import json
import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import requests

from tests.support.kubelet import Kubelet
from tests.support.needs import lacking, need
from tests.support.servers import free_port
from tests.support.waiting import until

RBAC = Path(__file__).parents[2] / "deploy/kubernetes-pool.yaml"
NAMESPACE = "gpusched-jobs"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
H100, L4 = "NVIDIA-H100-80GB-HBM3", "nvidia-l4"
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


class ControlPlane:
    """`kubeconfig` logs in as the service account of the RBAC manifest, with no other rights."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate, self.key = folder / "cert.pem", folder / "key.pem"
        self.kubectl = need("kubectl", "kubernetes-client")
        self._admin_token = secrets.token_hex(16)
        self._session = requests.Session()
        self._session.trust_env = False
        self.env = {
            "KUBECACHEDIR": str(folder / "cache"),
            "KUBECONFIG": os.devnull,
            "KUBERC": "off",
        }

    def api(self, method, path, body=None, missing_ok=False):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._admin_token}", "Content-Type": kind}
        reply = self._session.request(
            method, self.url + path, json=body, headers=headers, verify=self.certificate, timeout=60
        )
        assert reply.ok or (missing_ok and reply.status_code == 404), reply.text
        return reply.json()

    def pods(self):
        return self.api("GET", PODS)["items"]

    def delete_pods(self):
        self.api("DELETE", f"{PODS}?gracePeriodSeconds=1")
        until(lambda: not self.pods(), what=self.pods)

    def evict(self, name):
        """As `kubectl drain` does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api("POST", f"{PODS}/{name}/eviction", eviction)

    @contextmanager
    def gpu_quota(self, limit, used):
        """The controller that would count what is used does not run, so the test says it."""
        path, resource = f"/api/v1/namespaces/{NAMESPACE}/resourcequotas", "requests.nvidia.com/gpu"
        hard = {"hard": {resource: str(limit)}}
        self.api("POST", path, {"metadata": {"name": "team"}, "spec": hard})
        try:
            status = {**hard, "used": {resource: str(used)}}
            self.api("PATCH", f"{path}/team/status", {"status": status})
            until(self._refuses_gpus, what="the quota to take effect")
            yield
        finally:
            self.api("DELETE", f"{path}/team")
            until(lambda: not self._refuses_gpus(), what="the quota to go")

    def _refuses_gpus(self):
        container = {"name": "a", "image": "a", "resources": {"limits": {"nvidia.com/gpu": 99}}}
        pod = {"metadata": {"name": "trial"}, "spec": {"containers": [container]}}
        try:
            self.api("POST", f"{PODS}?dryRun=All", pod)
        except AssertionError as error:
            return "exceeded quota" in str(error)
        return False

    def token_of(self, account):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        return self.api("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def write_kubeconfig(self, file, token, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        file.write_text(json.dumps(config))
        return str(file)

    def pool(self, **fields):
        """A pool's table."""
        login = {"kubectl": self.kubectl, "kubeconfig": self.kubeconfig, "context": "test"}
        return {"type": "kubernetes", "namespace": NAMESPACE, **login, **fields}

    def start(self, exits):
        self._start_servers(exits)
        admin = self.write_kubeconfig(self.folder / "admin", self._admin_token)
        scheduler = [f"--kubeconfig={admin}", "--secure-port=0", "--leader-elect=false"]
        self._spawn(exits, "kube-scheduler", *scheduler)
        apply = [self.kubectl, f"--kubeconfig={admin}", "create", "--validate=false", "-f", RBAC]
        subprocess.run(apply, env=self.env, check=True, stdout=subprocess.DEVNULL)
        self.token = self.token_of("gpusched")
        self.kubeconfig = self.write_kubeconfig(self.folder / "kubeconfig", self.token)
        kubelet = Kubelet(self.api, self.folder / "pods", self.certificate, self.key)
        self.kubelet = exits.enter_context(kubelet)
        kubelet.add_node("plain")
        kubelet.add_node("big", 2, {"nvidia.com/gpu.product": H100}, [GPU_TAINT])
        for name in ("small-1", "small-2"):
            kubelet.add_node(name, 1, {"cloud.google.com/gke-accelerator": L4}, [GPU_TAINT])

    def _start_servers(self, exits):
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        request = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
        subprocess.run([*request, *subject, *files], check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self._admin_token},admin,1,system:masters\n")
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            exits,
            "etcd",
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            *(f"--initial-cluster=default={peers}", "--unsafe-no-fsync"),
        )
        self._spawn(
            exits,
            "kube-apiserver",
            *(f"--etcd-servers={clients}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--tls-cert-file=cert.pem", "--tls-private-key-file=key.pem"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-issuer=test", "--service-account-key-file=cert.pem"),
            "--service-account-signing-key-file=key.pem",
            # Both wait for controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            # The stand-in speaks WebSockets only.
            "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
        )
        until(self._is_ready, 180, lambda: (self.folder / "kube-apiserver.log").read_text()[-3000:])

    def _is_ready(self):
        with suppress(requests.RequestException):
            return self._session.get(f"{self.url}/readyz", verify=self.certificate, timeout=10).ok
        return False

    def _spawn(self, exits, name, *arguments):
        program = need(name, "etcd and kubernetes-server from conda-forge")
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [program, *arguments], cwd=self.folder, env={}, stdout=log, stderr=log
            )
        exits.callback(process.wait)
        exits.callback(process.kill)


@contextmanager
def control_plane():
    trial = [need("unshare", "util-linux"), "--mount", "--pid", "--fork", "true"]
    if subprocess.run(trial, capture_output=True).returncode:
        lacking("the stand-in kubelet needs root, to make namespaces")
    with ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="kubernetes-"))
        plane = ControlPlane(Path(folder))
        plane.start(exits)
        yield plane

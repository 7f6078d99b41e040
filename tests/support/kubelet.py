"""A stand-in kubelet: it runs each pod's command as a real process, and serves `exec`.

A pod has its own processes, root folder, volumes and variables. Every image is this machine's
/usr and /etc, read-only, and the network is this machine's loopback. Limits are not enforced.
"""

import json
import os
import re
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from shlex import quote
from urllib.parse import parse_qs, urlsplit

import psutil
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.needs import need
from tests.support.servers import free_port

IMAGE_VARIABLES = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "FROM_IMAGE": "yes"}
MISSING_IMAGE = "registry.invalid/missing:1"
STDIN, STDOUT, STDERR, RESULT, CLOSE = 0, 1, 2, 3, 255

_MAKE_ROOT = """
set -e
for name in usr etc bin sbin lib lib64; do
    if [ -h /$name ]; then ln -s "$(readlink /$name)" $name
    elif [ -d /$name ]; then mkdir $name && mount -o bind,ro /$name $name; fi
done
mkdir -m 1777 tmp
mkdir root proc dev
mount -t proc proc proc
for name in null zero random urandom; do touch dev/$name && mount --bind /dev/$name dev/$name; done
ln -s /proc/self/fd dev/fd
"""


def _expanded(word, variables):
    """As Kubernetes treats $(NAME) and $$ in a command."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), word
    )


class Container:
    def __init__(self, pod, folder):
        (spec,) = pod["spec"]["containers"]
        self.folder, self.root = folder, folder / "root"
        self.root.mkdir(parents=True)
        own = {each["name"]: each["value"] for each in spec.get("env", [])}
        self.variables = IMAGE_VARIABLES | {"HOSTNAME": pod["metadata"]["name"]} | own
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        script = _MAKE_ROOT
        for mount in spec["volumeMounts"]:
            source = volumes[mount["name"]].get("hostPath", {}).get("path", folder / mount["name"])
            paths = quote(str(source)), quote(f".{mount['mountPath']}")
            script += "mkdir -p {0} {1} && mount --bind {0} {1}\n".format(*paths)
        command = [_expanded(word, own) for word in spec["command"] + spec.get("args", [])]
        script += 'echo ready\nexec env -u OLDPWD chroot . "$@" >/dev/null 2>&1'
        namespaces = [need("unshare", "util-linux"), "--mount", "--pid", "--kill-child"]
        self.process = subprocess.Popen(
            [*namespaces, "sh", "-c", script, "sh", *command],
            cwd=self.root,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with self.process.stdout as ready:
            assert (said := ready.readline()) == b"ready\n", said
        (self.first,) = psutil.Process(self.process.pid).children()
        self.kill_at = self.ending = None

    def run(self, command):
        enter = [need("nsenter", "util-linux"), f"--target={self.first.pid}", "--mount", "--pid"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*enter, "--root", "--wd", *command],
            env=self.variables,
            bufsize=0,
            start_new_session=True,
            **pipes,
        )

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            self.first.send_signal(number)

    def remove(self):
        self.signal(9)
        self.process.wait()
        shutil.rmtree(self.folder)


class Kubelet:
    """Serves all the nodes. `api` is an administrator's `ControlPlane.api`."""

    def __init__(self, api, folder, certificate, key):
        self._api, self._folder, self.port = api, folder, free_port()
        self.containers = {}
        self.drops_streams = False  # closes each exec's connection without a result
        self._addresses, self._stopping = count(), threading.Event()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        self._server = serve(
            self._exec,
            "127.0.0.1",
            self.port,
            ssl=tls,
            subprotocols=["v5.channel.k8s.io"],
            max_size=None,
            ping_interval=None,
        )
        self._threads = [
            threading.Thread(target=work, daemon=True)
            for work in (self._server.serve_forever, self._follow)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads[1].join()
        for container in self.containers.values():
            container.remove()
        self._server.shutdown()

    def add_node(self, name, gpus=0, labels=None, taints=()):
        amounts = {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "500G", "pods": "50"}
        amounts["nvidia.com/gpu"] = str(gpus)
        status = {
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.port}},
        }
        metadata = {"name": name, "labels": labels or {}}
        node = {"metadata": metadata, "spec": {"taints": list(taints)}, "status": status}
        self._api("POST", "/api/v1/nodes", node)

    def kill(self, name, reason):
        """End a pod's container as the kernel would, for a reason such as OOMKilled."""
        self.containers[name].ending = reason
        self.containers[name].signal(9)

    def _follow(self):
        while not self._stopping.wait(0.15):
            for pod in self._api("GET", "/api/v1/pods?fieldSelector=spec.nodeName!=")["items"]:
                self._sync(pod)

    def _sync(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        container, grace_s = (
            self.containers.get(name),
            pod["metadata"].get("deletionGracePeriodSeconds"),
        )
        has_ended = pod["status"]["phase"] in ("Succeeded", "Failed")
        if container and container.process.poll() is not None:
            code = 137 if container.process.returncode else 0
            reason = container.ending or ("Error" if code else "Completed")
            end = {"terminated": {"exitCode": code, "reason": reason}}
            self._report(pod, path, "Failed" if code else "Succeeded", end)
            self.containers.pop(name).remove()
        elif container and grace_s is not None:
            container.signal(15)
            container.kill_at = min(container.kill_at or float("inf"), time.monotonic() + grace_s)
            if time.monotonic() >= container.kill_at:
                container.signal(9)
        elif grace_s is not None:
            self._api("DELETE", f"{path}?gracePeriodSeconds=0", missing_ok=True)
        elif container or has_ended or "containerStatuses" in pod["status"]:
            return
        elif (image := pod["spec"]["containers"][0]["image"]) == MISSING_IMAGE:
            waiting = {"reason": "ErrImagePull", "message": f"failed to resolve {image}: not found"}
            self._report(pod, path, "Pending", {"waiting": waiting})
        else:
            self.containers[name] = Container(pod, self._folder / name)
            address = f"127.0.1.{next(self._addresses) % 250 + 1}"
            self._report(pod, path, "Running", {"running": {}}, podIP=address)

    def _report(self, pod, path, phase, state, **more):
        (spec,) = pod["spec"]["containers"]
        container = {"name": spec["name"], "image": spec["image"], "imageID": "", "state": state}
        status = {
            "phase": phase,
            "startTime": pod["status"].get("startTime") or f"{datetime.now(UTC):%FT%TZ}",
            "containerStatuses": [{**container, "ready": "running" in state, "restartCount": 0}],
            **more,
        }
        self._api("PATCH", f"{path}/status", {"status": status}, missing_ok=True)

    def _exec(self, socket):
        url = urlsplit(socket.request.path)
        container = self.containers.get(url.path.split("/")[3])
        with suppress(ConnectionClosed):
            if container is None:
                result = {"status": "Failure", "message": "container not found"}
            else:
                command = parse_qs(url.query, keep_blank_values=True)["command"]
                result = _result(_attach(socket, container.run(command)))
            if not self.drops_streams:
                socket.send(bytes([RESULT]) + json.dumps(result).encode())


def _attach(socket, process):
    """Join the process to the socket's channels, and return its exit code."""

    def feed():
        with suppress(ConnectionClosed, OSError), process.stdin:
            for message in socket:
                if message[0] == CLOSE:
                    break
                data = memoryview(message)[1:]
                while data:
                    data = data[process.stdin.write(data) :]
        with suppress(ConnectionClosed):
            for _ in socket:  # or input that nobody reads would hold up the closing handshake
                pass

    def drain(pipe, channel):
        with suppress(ConnectionClosed), pipe:
            while data := os.read(pipe.fileno(), 1 << 15):
                socket.send(bytes([channel]) + data)

    threading.Thread(target=feed, daemon=True).start()
    errors = threading.Thread(target=drain, args=(process.stderr, STDERR), daemon=True)
    errors.start()
    drain(process.stdout, STDOUT)
    errors.join()
    code = process.wait()
    return code if code >= 0 else 128 - code


def _result(code):
    if code == 0:
        return {"status": "Success"}
    causes = [{"reason": "ExitCode", "message": str(code)}]
    return {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}

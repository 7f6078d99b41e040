"""Real containers for sandbox machines: podman as their Docker, and a registry on loopback."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
import threading
from pathlib import Path
from shlex import join

import psutil
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.support.needs import need
from tests.support.waiting import until

OCI = "application/vnd.oci.image"
LOGIN = ("me", "pa:ss 'w$rd")
PRIVATE = "private"

# What differs from Docker: the GPUs, limits that a test may not raise, and the login's file.
DOCKER = """#!/bin/sh
echo "$*" >>{folder}/calls
if [ "$1" = --config ]; then export REGISTRY_AUTH_FILE="$2/config.json"; shift 2; fi
for word; do
  shift
  case $word in
    --gpus) word=--volume ;;
    all) word=$(command -v nvidia-smi):/bin/nvidia-smi ;;
    memlock=-1) set -- "$@" nofile=1024:1024 --ulimit; word=nproc=1024:1024 ;;
  esac
  set -- "$@" "$word"
done
CONTAINERS_REGISTRIES_CONF={folder}/registries.conf exec {podman} "$@"
"""


def _layer(files, with_shell):
    """BusyBox and the given scripts, as a tar archive."""
    busybox = need("busybox", package="busybox-static")
    programs = subprocess.check_output([busybox, "--list"], text=True).split()
    contents = {"bin/busybox": Path(busybox).read_bytes()} | files
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
        for name in set(programs) - {"busybox"} - (set() if with_shell else {"sh"}):
            entry = tarfile.TarInfo(f"bin/{name}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(entry)
    return data.getvalue()


class Registry:
    """Serves the images that are added. The one named PRIVATE needs LOGIN."""

    def __init__(self):
        self.open = threading.Event()  # while it is clear, pulls wait
        self.open.set()
        self.failures = 0  # so many requests for a manifest are turned away
        self._manifests, self._blobs = {}, {}
        app = Request.application(self._answer)
        self._server = make_server("127.0.0.1", 0, app, threaded=True, ssl_context="adhoc")
        self.address = f"127.0.0.1:{self._server.port}"

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self._server.shutdown()
        self._thread.join()

    def add(self, name, files=None, with_shell=True, **config):
        """Returns the image's full name. `config` has the keys of an OCI image's, such as Env."""
        layer = _layer(files or {}, with_shell)
        described = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        self._manifests[name] = {
            "schemaVersion": 2,
            "config": self._keep("config.v1+json", json.dumps(described).encode()),
            "layers": [self._keep("layer.v1.tar+gzip", gzip.compress(layer, 1))],
        }
        return f"{self.address}/{name}:1"

    def _keep(self, kind, blob):
        self._blobs[_digest(blob)] = blob
        return {"mediaType": f"{OCI}.{kind}", "digest": _digest(blob), "size": len(blob)}

    def _answer(self, request):
        name, kind, wanted = [*request.path.split("/")[2:], "", ""][:3]
        given = request.authorization
        if name in ("", PRIVATE) and (not given or (given.username, given.password) != LOGIN):
            return _error(401, "UNAUTHORIZED", "authentication required")
        if kind == "blobs":
            self.open.wait()
            return Response(self._blobs[wanted])
        if kind == "manifests" and self.failures:
            self.failures -= 1
            return _error(400, "UNSUPPORTED", "try again later")
        if name in self._manifests:
            return Response(json.dumps(self._manifests[name]), mimetype=f"{OCI}.manifest.v1+json")
        return _error(404, "MANIFEST_UNKNOWN", "manifest unknown") if name else Response("{}")


def _digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def _error(status, code, message):
    body = json.dumps({"errors": [{"code": code, "message": message}]})
    return Response(body, status, {"WWW-Authenticate": 'Basic realm="test"'})


class Engine:
    """`program` takes Docker's command line, and keeps all its state in `folder`."""

    def __init__(self, folder, registry):
        need("runc")
        self._folder, self.program = folder, folder / "docker"
        self._podman = [need("podman"), "--storage-driver=vfs", "--runtime=runc"]
        self._podman += ["--cgroup-manager=cgroupfs", "--events-backend=none"]
        self._podman += [f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")]
        (folder / "registries.conf").write_text(
            f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n'
        )
        self.program.write_text(DOCKER.format(folder=folder, podman=join(self._podman)))
        self.program.chmod(0o755)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        def is_quiet():
            self.podman("rm", "--all", "--force", "--time=0")
            return not self._processes()

        # When a container exits, its monitor starts a `podman cleanup` that writes to the folder.
        until(is_quiet, what=self._processes)

    def _processes(self):
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return [words for words in commands if any(f"{self._folder}/" in word for word in words)]

    def podman(self, *arguments):
        return subprocess.check_output([*self._podman, *arguments], text=True, timeout=60)

    def calls(self):
        path = self._folder / "calls"
        return path.read_text() if path.exists() else ""

    def reboot(self):
        """What a Docker daemon does to its containers when the machine restarts."""
        self.podman("stop", "--all", "--time=0")
        self.podman("start", "--all", "--filter=restart-policy=always")

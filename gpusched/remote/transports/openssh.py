"""The system's OpenSSH client: its options, its pinned host key and its shared connection."""

import hashlib
import os
import re
import shlex
import stat
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpusched.files import ensure_content, read_or_empty
from gpusched.remote.access import SshTarget
from gpusched.remote.errors import HostKeyChanged, RemoteError
from gpusched.remote.identity import Identity
from gpusched.remote.transports.base import Transport

IDLE_CONNECTION_S = 90
MAX_OPEN_CONNECTIONS = 200  # by one user on one host; each is a process of about 1.5 MB
_KEY_ALIAS = "gpusched-machine"
_NAME = re.compile(r"[\w:\[][\w.:@,\[\]\\-]*", re.ASCII)

# ssh keeps the first value that it reads, so these win over the user's, on jump hosts too.
_ALWAYS = """\
BatchMode yes
ControlMaster no
ControlPath none
ClearAllForwardings yes
ForwardX11 no
RemoteCommand none
RequestTTY no
LogLevel ERROR
"""
_UNLESS_SET = """\
Host *
ConnectTimeout 15
ServerAliveInterval 10
ServerAliveCountMax 3
StrictHostKeyChecking accept-new
"""
_RENTAL = f"""\
ForwardAgent no
IdentityAgent none
IdentitiesOnly yes
PreferredAuthentications publickey
HostKeyAlias {_KEY_ALIAS}
GlobalKnownHostsFile /dev/null
CheckHostIP no
UpdateHostKeys no
KexAlgorithms ^curve25519-sha256
Ciphers ^aes128-gcm@openssh.com
"""


class OpenSsh(Transport):
    """One label's connection to one target. Its state is on disk, shared between processes."""

    name = "ssh"

    def __init__(
        self, target: SshTarget, identity: Identity | None, label: str, host_key: str | None
    ) -> None:
        self._target = target
        self._identity = identity
        self._host_key = host_key
        # Not TMPDIR: a socket's path must stay under about 100 bytes.
        self._folder = Path(f"/tmp/gpusched-ssh-{os.getuid()}")
        login = (label, replace(target, container=None), None if target.own_host else identity)
        name = hashlib.sha256(repr(login).encode()).hexdigest()[:24]
        self._socket = self._folder / "open" / name
        self._config = self._folder / f"{name}.config"
        self._known_hosts = self._folder / f"{name}.key"

    def argv(self, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        # A terminal has its own connection, so that it outlives the order.
        return [*self._login(["-t"] if terminal else None), f"exec {shlex.join(command)}"]

    def forward_argv(self, local_port: int, port: int) -> list[str]:
        options = ["-o", "ClearAllForwardings=no", "-o", "ExitOnForwardFailure=yes"]
        return self._login(["-N", *options, "-L", f"127.0.0.1:{local_port}:localhost:{port}"])

    def connect_argv(self, port: int) -> list[str]:
        return self._login(["-W", f"localhost:{port}"])

    def _login(self, own_options: Sequence[str] | None) -> list[str]:
        """With options of its own, it does not use the shared connection."""
        target = self._target
        for name in (target.host, target.user, target.jump):
            if name is not None and not _NAME.fullmatch(name):
                raise RemoteError(f"{name[:80]!r} is not a host or user name")
        self._make_private_folder()
        if not target.own_host:
            self._pin()
        ensure_content(self._config, os.fsencode(self._settings()))

        argv = ["ssh", "-F", str(self._config)]
        if own_options:
            argv += own_options
        elif self._is_worth_keeping():
            argv += ["-S", str(self._socket), "-o", "ControlMaster=auto"]
            argv += ["-o", f"ControlPersist={IDLE_CONNECTION_S}"]
        if self._host_key and not target.own_host:
            argv += ["-o", "StrictHostKeyChecking=yes"]
        for flag, value in (("-p", target.port), ("-l", target.user), ("-J", target.jump)):
            if value:
                argv += [flag, str(value)]
        return [*argv, "--", target.host]

    def is_broken(self, code: int, stderr: str, *, started: bool) -> bool:
        if not started and "Host key verification failed" in stderr:
            raise HostKeyChanged("the machine's SSH host key is not the one on record")
        return not started or code < 0 or code == 255

    def pin_host_key(self) -> str | None:
        """Return the key that a rental showed, and accept only that key from now on."""
        if self._target.own_host:
            return None
        self._host_key = self._host_key or self._known_key()
        if self._host_key is None:
            self.close()
            raise RemoteError("the machine's host key was not recorded")
        return self._host_key

    def close(self) -> None:
        self._disconnect()
        self._config.unlink(missing_ok=True)
        self._known_hosts.unlink(missing_ok=True)

    def _is_worth_keeping(self) -> bool:
        """Whether to keep the connection open: only if calls are frequent and under the cap."""
        is_busy = self._was_called_lately(self._socket.name)
        with suppress(FileNotFoundError):  # closed by another thread just now
            os.utime(self._config)
        if self._socket.exists():
            return True
        # A killed connection leaves its socket behind, so the idle ones are not counted.
        others = filter(self._was_called_lately, os.listdir(self._socket.parent))
        return is_busy and len(list(others)) < MAX_OPEN_CONNECTIONS

    def _was_called_lately(self, name: str) -> bool:
        try:
            called_at = (self._folder / f"{name}.config").stat().st_mtime
        except FileNotFoundError:
            return False
        return time.time() - called_at < IDLE_CONNECTION_S

    def _disconnect(self) -> None:
        if self._socket.exists():
            command = ["ssh", "-F", "/dev/null", "-S", str(self._socket), "-O", "exit", "machine"]
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
            self._socket.unlink(missing_ok=True)

    def _make_private_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        found = self._folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise RemoteError(f"{self._folder} must be a folder of yours with mode 700")
        self._socket.parent.mkdir(exist_ok=True)

    def _known_key(self) -> str | None:
        return " ".join(read_or_empty(self._known_hosts).decode().split()[1:3]) or None

    def _pin(self) -> None:
        if self._host_key is None:
            # A machine that is still booting may yet change its key.
            if not self._socket.exists():
                self._known_hosts.unlink(missing_ok=True)
        elif self._known_key() != self._host_key:
            self._disconnect()  # an open connection was made under another key
            ensure_content(self._known_hosts, f"{_KEY_ALIAS} {self._host_key}\n".encode())

    def _settings(self) -> str:
        target = self._target
        if not target.own_host:
            if self._identity is None:
                raise RemoteError("a rental needs this installation's SSH identity")
            key = _key_line(self._identity.key_file())
            return f"{_ALWAYS}{_RENTAL}{key}UserKnownHostsFile {self._known_hosts}\n{_UNLESS_SET}"
        key = _key_line(target.key_file) + "IdentitiesOnly yes\n" if target.key_file else ""
        theirs = [target.config_file] if target.config_file else _DEFAULT_CONFIGS
        includes = "".join(f"Include {_quoted(path)}\n" for path in theirs)
        return _ALWAYS + key + includes + _UNLESS_SET


_DEFAULT_CONFIGS = ["~/.ssh/config", "/etc/ssh/ssh_config"]


def _key_line(path: str | Path) -> str:
    return f"IdentityFile {_quoted(path).replace('%', '%%')}\n"


def _quoted(path: str | Path) -> str:
    text = os.path.abspath(os.path.expanduser(path))
    if re.search(r'["\\\n\r]|\$\{', text):
        raise RemoteError(f"ssh cannot use the path {text!r}: move the file")
    return f'"{text}"'

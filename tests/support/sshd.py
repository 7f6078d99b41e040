"""Real OpenSSH servers on loopback: a target, and a jump host that leads only there."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpusched.remote import identity
from gpusched.remote.access import SshTarget
from tests.support.needs import need
from tests.support.servers import free_port
from tests.support.waiting import until


class Sshd:
    """One server. `prefix` goes before its command line, such as nsenter's arguments."""

    def __init__(self, folder, name, settings, prefix=()):
        self.port = free_port()
        self.log = folder / f"{name}.log"
        self._key = folder / f"{name}.key"
        self._config = folder / f"{name}.conf"
        self._prefix = prefix
        self._config.write_text(
            f"{settings}\n"  # of two values, the first counts
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {self._key}\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/client.pub\nAuthenticationMethods publickey\n"
            "StrictModes no\nUsePAM no\nPermitUserRC no\nMaxStartups 100\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        self.change_key()

    def change_key(self):
        """Takes effect at the next start."""
        private, self.public_key = identity.generate()
        self._key.touch(0o600)
        self._key.write_text(private)

    def start(self):
        sshd = need("sshd", package="openssh-server")
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self.log.write_text("")
        self._process = subprocess.Popen(
            [*self._prefix, sshd, "-D", "-f", self._config, "-E", self.log],
            stdin=subprocess.DEVNULL,
            env={"PATH": os.defpath},
        )
        until(lambda: "Server listening" in self.log.read_text(), 20, self.log.read_text)

    def connections(self):
        return psutil.Process(self._process.pid).children()

    def stop(self):
        """Also cuts its connections. Detached jobs live on."""
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.terminate()
            self._process.wait()


@dataclass
class SshServers:
    folder: Path
    home: Path  # $HOME in sessions, which still start in the account's real home
    user: str
    key_file: Path
    config_file: Path  # knows both host keys and the aliases "jump" and "target" (by way of jump)
    identity: identity.Identity
    target: Sshd
    jump: Sshd

    def rental(self):
        return SshTarget(host="127.0.0.1", port=self.target.port, user=self.user)

    def own_host(self, jump=False):
        return SshTarget(
            host="127.0.0.1",
            port=self.target.port,
            user=self.user,
            own_host=True,
            key_file=str(self.key_file),
            jump=f"{self.user}@127.0.0.1:{self.jump.port}" if jump else None,
            config_file=str(self.config_file),
        )


@contextmanager
def ssh_servers(env=None, settings="", prefix=()):
    """Both servers, running. `env` is set in the target's sessions; `settings` are its own."""
    need("ssh", package="openssh-client")
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="sshd-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        home = folder / "home"
        home.mkdir()
        private, public = identity.generate()
        client = identity.Identity(private, folder)
        (folder / "client.pub").write_text(public + "\n")

        variables = " ".join(f'"{k}={v}"' for k, v in {"HOME": home, **(env or {})}.items())
        target = Sshd(folder, "target", f"SetEnv {variables}\n{settings}", prefix)
        jump = Sshd(folder, "jump", f"PermitOpen 127.0.0.1:{target.port}", prefix)
        (folder / "known_hosts").write_text(
            "".join(f"[127.0.0.1]:{each.port} {each.public_key}\n" for each in (target, jump))
        )
        config = folder / "config"
        config.touch(0o600)
        config.write_text(
            f"Host jump\n Port {jump.port}\n"
            f"Host target\n Port {target.port}\n ProxyJump jump\n"
            f"Host jump target\n HostName 127.0.0.1\n IdentityFile {client.key_file()}\n"
            f"Host *\n UserKnownHostsFile {folder}/known_hosts\n StrictHostKeyChecking yes\n"
            " IdentityAgent none\n IdentitiesOnly yes\n BatchMode yes\n"
        )
        for server in (target, jump):
            server.start()
            stack.callback(server.stop)
        user = getpass.getuser()
        yield SshServers(folder, home, user, client.key_file(), config, client, target, jump)

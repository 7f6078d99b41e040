"""What all pools share: they rent nothing, and are driven through a shell."""

from collections.abc import Iterator
from contextlib import contextmanager
from shlex import quote

from gpusched.discovery.plugins import Capabilities
from gpusched.providers import activation
from gpusched.providers.base import Machine, Provider, ProviderError
from gpusched.remote.access import Access, SshTarget
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import Host
from gpusched.remote.shell import Shell
from gpusched.spec.pools import Login

CALL_TIMEOUT_S = 30.0
ENDED = "ended"  # the file that `Host.end` leaves in an order's folder


class PoolProvider(Provider):
    capabilities = Capabilities(rents=False, bills_while_booting=False)

    def machines(self) -> list[Machine]:
        return []


@contextmanager
def failing_as(kind: type[ProviderError], subject: str) -> Iterator[None]:
    try:
        yield
    except RemoteError as error:
        raise kind(f"{subject}: {error}") from error


def ssh_target(host: str, *logins: Login) -> SshTarget:
    """For each setting, the first login that has it wins."""
    given = {
        name: value
        for login in reversed(logins)
        for name in Login.model_fields
        if (value := getattr(login, name))
    }
    return SshTarget(host=host, own_host=True, config_file=given.pop("ssh_config", None), **given)


def root_script(folder: str) -> str:
    """Sets $root to the absolute path of a pool's folder."""
    return f"root={'' if folder.startswith('/') else '$HOME/'}{quote(folder)}\n"


def open_order(shell: Shell, folder: str, label: str, activate: str) -> str:
    """Make the order's folder with its activation file, and return the absolute root."""
    script = f"""{root_script(folder)}
        umask 077 && mkdir -p "$root"/{quote(label)} &&
        printf %s {quote(activate)} >"$root"/{quote(label)}/{activation.FILE} && printf %s "$root"
    """
    done = shell.run(script, timeout_s=CALL_TIMEOUT_S)
    return done.checked(f"making a folder in {folder}").decode(errors="replace")


def end_order(access: Access, label: str, *, clean: bool) -> None:
    with failing_as(ProviderError, access.ssh.host if access.ssh else "this machine"):
        Host(access, label, None, None).end(clean)

"""GPU slots on hosts that the user reaches by SSH."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from shlex import quote

from gpusched.providers import activation
from gpusched.providers.base import (
    CreateResult,
    Machine,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    Purchase,
    ScanResult,
)
from gpusched.providers.pool_base import (
    CALL_TIMEOUT_S,
    ENDED,
    PoolProvider,
    end_order,
    failing_as,
    open_order,
    ssh_target,
)
from gpusched.providers.slots import host_offers, slot_environment
from gpusched.providers.ssh import PLUGIN, SshHost, SshPool
from gpusched.remote.access import Access, SshTarget
from gpusched.remote.shell import Shell


class SshHosts(PoolProvider):
    """A machine id is `LABEL|HOST|PORT|SLOT|ROOT`: enough to end a job after its host or folder
    has left the settings."""

    capabilities = PLUGIN.capabilities

    def __init__(self, name: str, pool: SshPool) -> None:
        self.name = name
        self._pool = pool
        self._hosts = {(host.host, str(host.port or pool.port or "")): host for host in pool.hosts}

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        """Asks no host, so that one which is down cannot hold up the rest."""
        pool = self._pool
        offers = []
        for (name, port), host in self._hosts.items():
            address = f"{name}:{port}" if port else name
            offers += [
                replace(
                    offer,
                    gpu=(host.gpu or pool.gpu) if offer.gpu_count else None,
                    vram_gb=(host.vram_gb or pool.vram_gb) if offer.gpu_count else None,
                    rent_usd_per_hour=pool.usd_per_hour,
                    host_id=address,
                    network=self.name,
                    details={**offer.details, "host": name, "port": port},
                )
                for offer in host_offers(self.name, address, host.slots or pool.slots)
            ]
        return ScanResult(offers)

    def check(self) -> list[str]:
        def log_in(address: tuple[str, str]) -> None:
            shell = Shell(self._target(*address), None, "doctor", None)
            with failing_as(ProviderError, address[0]), closing(shell):
                shell.run(":", timeout_s=CALL_TIMEOUT_S).checked("logging in")

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(log_in, self._hosts))
        return ["every host answers"]

    def create(self, purchase: Purchase) -> CreateResult:
        label = purchase.label
        host, port, slot = (purchase.offer.details[key] for key in ("host", "port", "slot"))
        shell = Shell(self._target(host, port), None, label, None)
        activate = activation.activation(purchase.spec, self._pool)
        # Whatever became of the call, no job has started, so another slot may take it at once.
        with failing_as(OfferUnavailable, host):
            root = open_order(shell, self._pool.folder, label, activate)
        machine_id = "|".join([label, host, port, slot, root])
        return CreateResult(machine_id, self._machine(machine_id))

    def machine(self, machine_id: str) -> Machine | None:
        label, access = self._order(machine_id)
        shell = Shell(access.ssh, None, label, None)
        with failing_as(ProviderError, self.name):
            ended = quote(f"{access.root}/{label}/{ENDED}")
            if shell.run(f"test -e {ended}", timeout_s=CALL_TIMEOUT_S).code:
                return self._machine(machine_id)
        shell.close()
        return None

    def terminate(self, machine_id: str) -> bool:
        label, access = self._order(machine_id)
        end_order(access, label, clean=self._pool.clean_up)
        return True

    def _machine(self, machine_id: str) -> Machine:
        label, access = self._order(machine_id)
        _, host, port, _ = machine_id.split("|", 3)
        known = self._hosts.get((host, port))
        address = known.address if known else None
        return Machine(
            id=machine_id, state="running", label=label, access=access, private_address=address
        )

    def _order(self, machine_id: str) -> tuple[str, Access]:
        label, host, port, slot, root = machine_id.split("|", 4)
        return label, Access(
            ssh=self._target(host, port),
            root=root,
            prelude=activation.prelude(root, label),
            env=slot_environment(slot),
        )

    def _target(self, host: str, port: str) -> SshTarget:
        known = self._hosts.get((host, port))
        login = known or SshHost(host=host, port=int(port) if port else None)
        return ssh_target(host, login, self._pool)

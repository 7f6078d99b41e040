"""A VM as we ask for it, and as Google describes it."""

import math
from typing import Any

from pydantic import AwareDatetime, Field

from gpusched.providers.base import Billing, Machine, Purchase, State
from gpusched.providers.gcp.catalogue import HYPERDISK, LONGEST_RUN_S
from gpusched.providers.gcp.service import Reply
from gpusched.remote.access import Access, SshTarget, order_file

USER = "gpusched"
LABEL = "gpusched"
NETWORK = "global/networks/default"
PORTS_KEY = "gpusched-ports"
SSH_PORT_KEY = "gpusched-ssh-port"  # for a VM whose sshd is not on 22
SHORTEST_RUN_S = 30
# The VM holds no credentials, so all that it can do is ask its startup script to power it off.
SELF_DESTRUCT = 'touch "$HOME/.gpusched/power-off"'
STATES: dict[str, tuple[State, Billing]] = {
    "PENDING": ("booting", "none"),
    "PROVISIONING": ("booting", "disk"),
    "STAGING": ("booting", "disk"),
    "RUNNING": ("running", "full"),
    "REPAIRING": ("failed", "disk"),
    "PENDING_STOP": ("stopped", "full"),
    "STOPPING": ("stopped", "disk"),
    "STOPPED": ("stopped", "disk"),
    "SUSPENDING": ("stopped", "full"),
    "SUSPENDED": ("stopped", "disk"),
    "TERMINATED": ("stopped", "disk"),  # Google's word for stopped
}


class _AccessConfig(Reply):
    address: str | None = Field(None, alias="natIP")


class _Interface(Reply):
    address: str | None = Field(None, alias="networkIP")
    access_configs: list[_AccessConfig] = Field(default_factory=list)


class _Item(Reply):
    key: str
    value: str = ""


class _Metadata(Reply):
    items: list[_Item] = Field(default_factory=list)


class Instance(Reply):
    name: str
    zone: str  # a URL
    status: str
    labels: dict[str, str] = Field(default_factory=dict)
    metadata: _Metadata = Field(default_factory=_Metadata)
    network_interfaces: list[_Interface] = Field(default_factory=list)
    creation_timestamp: AwareDatetime | None = None
    last_start_timestamp: AwareDatetime | None = None
    last_stop_timestamp: AwareDatetime | None = None

    def machine(self) -> Machine:
        state, billing = STATES.get(self.status, ("booting", "full"))
        metadata = {item.key: item.value for item in self.metadata.items}
        configs = (config for nic in self.network_interfaces for config in nic.access_configs)
        address = next((config.address for config in configs if config.address), None)
        access, ports = None, {}
        if state == "running" and address:
            ssh_port = metadata.get(SSH_PORT_KEY, "")
            port = int(ssh_port) if ssh_port.isdecimal() else 22
            access = Access(ssh=SshTarget(host=address, port=port, user=USER))
            ports = {
                opened: f"{address}:{opened.partition('/')[0]}"
                for opened in metadata.get(PORTS_KEY, "").split()
            }
        created, started, stopped = (
            moment.timestamp() if moment else None
            for moment in (
                self.creation_timestamp,
                self.last_start_timestamp,
                self.last_stop_timestamp,
            )
        )
        return Machine(
            id=f"{self.zone.rpartition('/')[2]}/{self.name}",
            state=state,
            billing=billing,
            label=self.labels.get(LABEL),
            access=access,
            private_address=next((nic.address for nic in self.network_interfaces), None),
            ports=ports,
            detail=self.status if self.status.isidentifier() else "",
            created_at=created,
            billed_from=started,
            billed_until=stopped if state == "stopped" else None,
        )


def startup_script(label: str, start_within_s: float) -> str:
    """Runs as root. Powers off when asked to, or when no runner is armed in time."""
    folder = f"/home/{USER}/.gpusched"
    armed = order_file(label, "armed", f"/home/{USER}")
    return f"""\
#!/bin/sh
rm -f {armed} {folder}/power-off
(left={math.ceil(start_within_s)}
until [ -e {folder}/power-off ]; do
  [ "$left" -gt 0 ] || [ -e {armed} ] || break
  sleep 1
  left=$((left - 1))
done
poweroff) >/dev/null 2>&1 &
"""


def instance_request(purchase: Purchase, image: str) -> dict[str, Any]:
    offer, spec = purchase.offer, purchase.spec
    zone = f"zones/{offer.details['zone']}"
    run_s = min(max(purchase.end_within_s or LONGEST_RUN_S, SHORTEST_RUN_S), LONGEST_RUN_S)
    disk = {
        "sourceImage": image,
        "diskSizeGb": str(math.ceil(max(spec.disk_gb, offer.min_disk_gb))),
        "diskType": f"{zone}/diskTypes/{offer.details['disk_type']}",
    }
    if offer.details["disk_type"] == HYPERDISK:  # the default speeds cost extra
        disk |= {"provisionedIops": "3000", "provisionedThroughput": "140"}
    metadata = {
        "ssh-keys": f"{USER}:{purchase.public_key.strip()}",
        "block-project-ssh-keys": "TRUE",
        "enable-oslogin": "FALSE",
        "startup-script": startup_script(purchase.label, purchase.start_within_s),
        PORTS_KEY: " ".join(spec.ports),
    }
    spot = offer.kind == "spot"
    body = {
        "name": purchase.label,
        "machineType": f"{zone}/machineTypes/{offer.details['machine_type']}",
        "labels": {LABEL: purchase.label},
        "tags": {"items": [purchase.label]},
        "scheduling": {
            "provisioningModel": "SPOT" if spot else "STANDARD",
            "instanceTerminationAction": "DELETE",
            "maxRunDuration": {"seconds": str(math.ceil(run_s))},
            # A GPU or spot VM cannot migrate, and an on-demand E2 must.
            "onHostMaintenance": "TERMINATE" if spot or offer.gpu_count else "MIGRATE",
            "automaticRestart": False,
        },
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
        "networkInterfaces": [{"network": NETWORK, "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}],
        "metadata": {"items": [{"key": key, "value": value} for key, value in metadata.items()]},
    }
    if attached := offer.details["attached"]:
        kind = f"{zone}/acceleratorTypes/{attached}"
        body["guestAccelerators"] = [{"acceleratorType": kind, "acceleratorCount": offer.gpu_count}]
    return body


def firewall_request(purchase: Purchase) -> dict[str, Any]:
    ports = (port.split("/") for port in purchase.spec.ports)
    return {
        "name": purchase.label,
        "network": NETWORK,
        "direction": "INGRESS",
        "sourceRanges": ["0.0.0.0/0"],
        "targetTags": [purchase.label],
        "allowed": [{"IPProtocol": protocol, "ports": [number]} for number, protocol in ports],
    }

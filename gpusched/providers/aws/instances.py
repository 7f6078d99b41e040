"""An instance as we ask for it, and as AWS describes it."""

import base64
import math
import re
from contextlib import suppress
from datetime import datetime
from decimal import ROUND_DOWN, Decimal

from pydantic import AwareDatetime, Field

from gpusched.placement.offer import MICRO
from gpusched.providers.aws import guest
from gpusched.providers.aws.api import Json, Reply
from gpusched.providers.aws.catalogue import Image
from gpusched.providers.aws.prices import ADDRESS_USD_PER_HOUR, SpotPrices
from gpusched.providers.base import Billing, Machine, Purchase, State, StopCause
from gpusched.providers.checked import Hostname
from gpusched.remote.access import Access, SshTarget

LABEL = "gpusched"
PORTS = "gpusched-ports"
EXTRAS = "gpusched-extras"  # USD per hour for the disk and the address
SSH_PORT = "gpusched-ssh-port"  # for a machine whose sshd is not on 22
LONGEST_TAG = 256
STATES: dict[str, tuple[State, Billing]] = {
    "pending": ("booting", "disk"),
    "running": ("running", "full"),
    "stopping": ("stopped", "disk"),
    "stopped": ("stopped", "disk"),
    "shutting-down": ("stopped", "none"),
    "terminated": ("gone", "none"),
}


class _State(Reply):
    name: str


class _Reason(Reply):
    code: str = ""


class _Placement(Reply):
    availability_zone: str


class Instance(Reply):
    instance_id: str
    instance_type: str
    placement: _Placement
    state: _State
    state_reason: _Reason = Field(default_factory=_Reason)
    state_transition_reason: str = ""
    instance_lifecycle: str = ""
    client_token: str = ""
    tags: dict[str, str] = Field(default_factory=dict)
    public_ip_address: Hostname = None
    private_ip_address: Hostname = None
    launch_time: AwareDatetime | None = None

    @property
    def has_moving_price(self) -> bool:
        is_running = self.state.name == "running"
        return is_running and self.instance_lifecycle == "spot" and EXTRAS in self.tags

    def machine(self, region: str, spot: SpotPrices) -> Machine:
        state, billing = STATES.get(self.state.name, ("booting", "full"))
        address, access, ports = self.public_ip_address, None, {}
        if state == "running" and address:
            ssh_port = self.tags.get(SSH_PORT, "")
            port = int(ssh_port) if ssh_port.isdecimal() else 22
            access = Access(ssh=SshTarget(host=address, port=port, user=guest.USER))
            opened = " ".join(each for name, each in self.tags.items() if name.startswith(PORTS))
            ports = {each: f"{address}:{each.partition('/')[0]}" for each in opened.split()}
        has_stopped = state in ("stopped", "gone")
        reason = self.state_reason.code if has_stopped else ""
        return Machine(
            id=f"{region}/{self.instance_id}",
            state=state,
            billing=billing,
            label=self.tags.get(LABEL) or self.client_token or None,  # tags may be seen late
            access=access,
            private_address=self.private_ip_address,
            usd_per_hour=self._rate(spot),
            ports=ports,
            detail=reason if re.fullmatch(r"[\w.]{1,80}", reason) else "",
            stop_cause=StopCause.PREEMPTED if reason.startswith("Server.SpotInstance") else None,
            created_at=self.launch_time.timestamp() if self.launch_time else None,
            billed_until=self._changed_at() if has_stopped else None,
        )

    def _rate(self, spot: SpotPrices) -> Decimal | None:
        price = spot.get((self.placement.availability_zone, self.instance_type))
        if price and self.has_moving_price and re.fullmatch(r"\d+\.\d+", self.tags[EXTRAS]):
            return price + Decimal(self.tags[EXTRAS])
        return None

    def _changed_at(self) -> float | None:
        """The middle of the second in words such as "User initiated (2026-01-31 09:44:26 GMT)"."""
        with suppress(ValueError):
            if found := re.search(r"\((.{19}) GMT\)", self.state_transition_reason):
                return datetime.fromisoformat(f"{found[1]}Z").timestamp() + 0.5
        return None


def launch_request(purchase: Purchase, image: Image, subnet: str, security_group: str) -> Json:
    offer, spec = purchase.offer, purchase.spec
    disk_gb = math.ceil(max(spec.disk_gb, image.size_gb))
    extras = (ADDRESS_USD_PER_HOUR + offer.disk_usd_per_hour(disk_gb)).quantize(MICRO)
    tags = {"Name": purchase.label, LABEL: purchase.label, EXTRAS: str(extras)}
    lines = re.findall(rf"\S.{{0,{LONGEST_TAG - 1}}}(?!\S)", " ".join(spec.ports))
    tags |= {f"{PORTS}-{number}": line for number, line in enumerate(lines)}
    parks = offer.kind == "on-demand" and spec.unattended == "park"
    request: Json = {
        "ClientToken": purchase.label,
        "ImageId": image.image_id,
        "InstanceType": offer.details["instance_type"],
        "MinCount": 1,
        "MaxCount": 1,
        "InstanceInitiatedShutdownBehavior": "stop" if parks else "terminate",
        "UserData": base64.b64encode(guest.user_data(purchase).encode()).decode(),
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "BlockDeviceMappings": [
            {
                "DeviceName": image.root_device_name,
                "Ebs": {"VolumeSize": disk_gb, "VolumeType": "gp3", "DeleteOnTermination": True},
            }
        ],
        "NetworkInterfaces": [
            {
                "DeviceIndex": 0,
                "SubnetId": subnet,
                "Groups": [security_group],
                "AssociatePublicIpAddress": True,
                "DeleteOnTermination": True,
            }
        ],
        "TagSpecifications": [
            {"ResourceType": kind, "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
            for kind in ("instance", "volume")
        ],
    }
    if offer.kind == "spot":
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if spec.price_limit is not None:  # AWS then keeps to the limit while no worker is up
            quoted = purchase.rent_usd_per_hour - ADDRESS_USD_PER_HOUR
            ceiling = max(spec.price_limit - extras, quoted)
            options["MaxPrice"] = str(ceiling.quantize(MICRO, ROUND_DOWN))
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    return request

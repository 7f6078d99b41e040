"""EC2, with as much of SSM and of the price list as renting needs. They share one address.

A host is an instance type in one zone, and its price includes the public address. A rental's id is
"region/instance id". An account's `extra` holds its "security groups" and "placement groups".

Reads lag writes: the first look at a new instance misses it, and for `listing_delay_s` every call
does. `give_notice` warns a spot rental of its end.

Quirks: "no-quota", "short-pages", "no-default-vpc", "slow-groups" (a new security group is unknown
to the next two calls), "internal-error" (a launch fails, and leaves its instance).
"""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from flask import request

from gpusched.placement.offer import Kind
from gpusched.sandbox import aws_catalogue as catalogue
from gpusched.sandbox import aws_guest, aws_protocol
from gpusched.sandbox.aws_protocol import Json, signer, xml
from gpusched.sandbox.market import EmptyBalance, Market, SoldOut
from gpusched.sandbox.records import Account, Host, Rental, Rules
from gpusched.sandbox.times import rfc3339
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

T = TypeVar("T")
Action = Callable[[Account, str, Json], Json]  # takes the region and the parameters
VPC = "vpc-0a1b2c3d"
CHANGING_S = 0.3  # how long an instance is "stopping" or "shutting-down"
LISTED_AFTER_END_S = 3600
STATES = {"booting": "pending", "stopped": "stopped", "ended": "terminated"}
REASONS = {
    "preempted": "Server.SpotInstanceTermination",
    "self": "Client.InstanceInitiatedShutdown",
    "deleted": "Client.UserInitiatedShutdown",
}
USUAL_ERRORS = {
    400: ("InvalidParameterValue", 400),
    401: ("AuthFailure", 401),
    429: ("RequestLimitExceeded", 503),
    500: ("InternalError", 500),
}


class Refusal(Exception):
    def __init__(self, code: str, message: str = "", status: int = 400) -> None:
        self.code, self.message, self.status = code, message, status

    def reply(self) -> Reply:
        if aws_protocol.is_json():
            return {"__type": self.code, "message": self.message}, self.status
        error = {"Error": {"Code": self.code, "Message": self.message}}
        return xml("Response", {"Errors": error, "RequestID": "0"}), self.status


def give_notice(market: Market, rental: Rental) -> None:
    """The metadata service announces the rental's end. `market.preempt` then brings it about."""
    _notice_file(market, rental).parent.mkdir(parents=True, exist_ok=True)
    _notice_file(market, rental).touch()


def _notice_file(market: Market, rental: Rental) -> Path:
    return market.machines.folder_of(rental) / "spot-notice"


class AwsWire(Wire):
    rules = Rules(rent_while_booting=False, disk_price=catalogue.DISK_USD_PER_GB_MONTH / 730)

    def __init__(self, market: Market, url: str) -> None:
        super().__init__(market, url)
        self._actions: dict[str, tuple[str, Action]] = {
            "GetParameter": ("search", self.parameter),
            "GetProducts": ("search", self.products),
            "DescribeImages": ("search", self.images),
            "DescribeSubnets": ("search", self.subnets),
            "DescribeInstanceTypes": ("search", self.types),
            "DescribeInstanceTypeOfferings": ("search", self.offerings),
            "DescribeSpotPriceHistory": ("search", self.spot_prices),
            "DescribeSecurityGroups": ("firewall", self.groups),
            "CreateSecurityGroup": ("firewall", self.create_group),
            "AuthorizeSecurityGroupIngress": ("firewall", self.authorize),
            "DeleteSecurityGroup": ("firewall", self.delete_group),
            "CreatePlacementGroup": ("firewall", self.create_placement_group),
            "RunInstances": ("create", self.run),
            "DescribeInstances": ("list", self.instances),
            "StartInstances": ("start", self.start),
            "TerminateInstances": ("delete", self.terminate),
        }

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/", "unknown", lambda caller: Refusal("InvalidAction").reply()),
            Route("POST", aws_guest.POWER_OFF_PATH, "poweroff", self.power_off, rental_key=True),
        ]

    def body(self) -> Any:
        return aws_protocol.parameters()

    def resolve(self, route: Route, body: Any) -> Route:
        if route.path != "/" or body.get("Action") not in self._actions:
            return route
        operation, action = self._actions[body["Action"]]
        operation = "get" if operation == "list" and "InstanceId" in body else operation
        return replace(route, operation=operation, handler=partial(self._serve, action))

    def _serve(self, action: Action, caller: Caller) -> Reply:
        name, (_, region, service) = caller.body["Action"], signer()
        owner = {"GetProducts": "pricing", "GetParameter": "ssm"}.get(name, "ec2")
        try:
            if region not in catalogue.REGIONS or service != owner:
                raise Refusal("AuthFailure", "The credentials could not be validated", 401)
            self._follow_spot_prices(caller.account)
            answer = action(caller.account, region, caller.body)
        except Refusal as refusal:
            return refusal.reply()
        return xml(f"{name}Response", answer) if owner == "ec2" else answer

    def key(self) -> str:
        return signer().key if request.path == "/" else super().key()

    def error(self, status: int, message: str) -> Reply:
        code, status = USUAL_ERRORS[status]
        return Refusal(code, message, status).reply()

    def env(self) -> dict[str, str]:
        key = self.market.account.key
        return {
            "GPUSCHED_AWS_URL": self.url,
            "GPUSCHED_AWS_REGIONS": ",".join(catalogue.REGIONS),
            "GPUSCHED_AWS_ACCESS_KEY_ID": key,
            "GPUSCHED_AWS_SECRET_ACCESS_KEY": aws_protocol.secret_of(key),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def adapt(self, host: Host) -> None:
        family = catalogue.family_of(host)
        host.gpu, host.vram_gb = family.smi_name, family.mib / 1024
        host.upload_price = Decimal("0.09")
        zones = [zone for zone in catalogue.ZONES if catalogue.REGIONS[zone[:-1]] == host.country]
        taken = [h.extra["zone"] for h in self.market.hosts.values() if h.gpu == host.gpu]
        host.extra.setdefault("zone", min(zones or catalogue.ZONES, key=taken.count))
        host.country = catalogue.REGIONS[host.extra["zone"][:-1]]

    def _hosts(self, region: str) -> list[Host]:
        return [host for host in self.market.hosts.values() if host.extra["zone"][:-1] == region]

    def _page(self, body: Json, field: str, rows: list[Any], token: str = "nextToken") -> Json:
        start = int(body.get("NextToken", 0))
        end = start + (2 if "short-pages" in self.market.quirks else 1000)
        return {field: rows[start:end]} | ({token: str(end)} if end < len(rows) else {})

    # The catalogue

    def parameter(self, account: Account, region: str, body: Json) -> Json:
        if not body["Name"].startswith("/aws/service/"):
            raise Refusal("ParameterNotFound")
        return {"Parameter": {"Name": body["Name"], "Value": catalogue.image_of(region)}}

    def products(self, account: Account, region: str, body: Json) -> Json:
        rows = catalogue.products(list(self.market.hosts.values()))
        for each in body["Filters"]:
            values = each["Value"].split(",") if each["Type"] == "ANY_OF" else [each["Value"]]
            rows = [
                row for row in rows if row["product"]["attributes"].get(each["Field"]) in values
            ]
        return self._page(body, "PriceList", list(map(json.dumps, rows)), "NextToken")

    def images(self, account: Account, region: str, body: Json) -> Json:
        if body["ImageId"] != [catalogue.image_of(region)]:
            raise Refusal("InvalidAMIID.NotFound", f"The image id {body['ImageId']} does not exist")
        root = {"deviceName": catalogue.ROOT_DEVICE, "ebs": {"volumeSize": catalogue.IMAGE_GB}}
        image = {"imageId": body["ImageId"][0], "rootDeviceName": catalogue.ROOT_DEVICE}
        return {"imagesSet": [image | {"blockDeviceMapping": [root]}]}

    def subnets(self, account: Account, region: str, body: Json) -> Json:
        is_default = str("no-default-vpc" not in self.market.quirks).lower()
        rows = [
            {"subnetId": f"subnet-{zone}", "vpcId": VPC, "availabilityZone": zone}
            for zone in catalogue.ZONES
            if zone[:-1] == region
            and _passes(body, subnet_id=f"subnet-{zone}", default_for_az=is_default)
        ]
        return self._page(body, "subnetSet", rows)

    def _matching(self, region: str, body: Json) -> list[Host]:
        return [h for h in self._hosts(region) if _passes(body, instance_type=catalogue.type_of(h))]

    def types(self, account: Account, region: str, body: Json) -> Json:
        rows = list(map(catalogue.instance_type, self._matching(region, body)))
        broken = [{"instanceType": "g6.0xlarge"}] * (self.market.malformed_offers if rows else 0)
        return self._page(body, "instanceTypeSet", [*broken, *rows])

    def offerings(self, account: Account, region: str, body: Json) -> Json:
        by_zone = body.get("LocationType") == "availability-zone"
        rows = [
            {
                "instanceType": catalogue.type_of(h),
                "location": h.extra["zone"] if by_zone else region,
            }
            for h in self._matching(region, body)
        ]
        return self._page(body, "instanceTypeOfferingSet", rows)

    def spot_prices(self, account: Account, region: str, body: Json) -> Json:
        """Newest first, with the price before it."""
        rows = [
            {
                "availabilityZone": host.extra["zone"],
                "instanceType": catalogue.type_of(host),
                "spotPrice": f"{(host.spot_price - catalogue.ADDRESS_USD) / divisor:.6f}",
                "timestamp": rfc3339(int(time.time()) - age_s),
            }
            for host in self._hosts(region)
            if host.spot_price and catalogue.type_of(host) in body["InstanceType"]
            for age_s, divisor in ((0, 1), (3600, 2))
        ]
        return self._page(body, "spotPriceHistorySet", rows)

    def _follow_spot_prices(self, account: Account) -> None:
        """A spot instance pays the price of the moment, and ends when that passes its ceiling."""
        for rental in list(account.live.values()):
            price = rental.host.spot_price
            if rental.kind == "spot" and price and price * rental.host.markup != rental.rent:
                if price > rental.extra.get("ceiling", price):
                    self.market.preempt(rental)
                else:
                    self.market.set_bid(rental, price)

    # Groups

    def _groups(self, account: Account, region: str) -> dict[str, Json]:
        by_region: dict[str, dict[str, Json]] = account.extra.setdefault("security groups", {})
        return by_region.setdefault(region, {})

    def _group(self, account: Account, region: str, group_id: str) -> Json:
        group = self._groups(account, region).get(group_id)
        if group is None or _is_missed(group):
            raise Refusal("InvalidGroup.NotFound", f"The security group {group_id} does not exist")
        return group

    def groups(self, account: Account, region: str, body: Json) -> Json:
        rows = [
            {
                "groupId": group_id,
                "groupName": group["name"],
                "ipPermissions": [{"ipProtocol": rule["IpProtocol"]} for rule in group["rules"]],
                "tagSet": _tag_set(group["tags"]),
            }
            for group_id, group in self._groups(account, region).items()
            if _passes(body, vpc_id=VPC, group_name=group["name"]) and not _is_missed(group)
        ]
        return self._page(body, "securityGroupInfo", rows)

    def create_group(self, account: Account, region: str, body: Json) -> Json:
        groups, name = self._groups(account, region), body["GroupName"]
        if any(group["name"] == name for group in groups.values()):
            raise Refusal("InvalidGroup.Duplicate", f"The security group {name} already exists")
        group_id, misses = f"sg-{secrets.token_hex(8)}", 2 * ("slow-groups" in self.market.quirks)
        tags = _tags(body, "security-group")
        groups[group_id] = {"name": name, "rules": [], "tags": tags, "misses": misses}
        return {"groupId": group_id}

    def authorize(self, account: Account, region: str, body: Json) -> Json:
        rules = self._group(account, region, body["GroupId"])["rules"]
        if any(rule in rules for rule in body["IpPermissions"]):
            raise Refusal("InvalidPermission.Duplicate", "The rule already exists")
        rules += body["IpPermissions"]
        return {"return": True}

    def delete_group(self, account: Account, region: str, body: Json) -> Json:
        group = self._group(account, region, body["GroupId"])
        if any(rental.extra.get("group") is group for rental in account.live.values()):
            raise Refusal("DependencyViolation", "The group has a dependent object")
        del self._groups(account, region)[body["GroupId"]]
        return {"return": True}

    def create_placement_group(self, account: Account, region: str, body: Json) -> Json:
        groups = account.extra.setdefault("placement groups", set())
        if (region, body["GroupName"]) in groups:
            raise Refusal("InvalidPlacementGroup.Duplicate", "The group already exists")
        groups.add((region, body["GroupName"]))
        return {"return": True}

    # Instances

    def run(self, account: Account, region: str, body: Json) -> Json:
        """A client token holds in one zone only."""
        zone = body["NetworkInterface"][0]["SubnetId"].removeprefix("subnet-")
        token = zone, body.get("ClientToken") or secrets.token_hex()
        launched: dict[tuple[str, str], Rental] = account.extra.setdefault("tokens", {})
        if token not in launched:
            launched[token] = self._launch(account, zone, body)
            if "internal-error" in self.market.quirks:
                raise Refusal("InternalError", "An internal error has occurred", 500)
        elif launched[token].extra["request"] != body:
            raise Refusal("IdempotentParameterMismatch", "The token was used with other arguments")
        return {"instancesSet": [_instance(launched[token])]}

    def _launch(self, account: Account, zone: str, body: Json) -> Rental:
        region, (device,) = zone[:-1], body["BlockDeviceMapping"]
        group = self._group(account, region, body["NetworkInterface"][0]["SecurityGroupId"][0])
        self._check_launch(account, region, body)
        spot = body.get("InstanceMarketOptions", {}).get("SpotOptions")
        kind: Kind = "spot" if spot else "on-demand"
        hosts = (h for h in self._hosts(region) if catalogue.type_of(h) == body["InstanceType"])
        host = next((each for each in hosts if each.extra["zone"] == zone), None)
        if host is None:
            raise Refusal("Unsupported", f"The instance type is not supported in {zone}")
        tags = _tags(body, "instance")
        extra: Json = {"request": body, "group": group, "tags": tags, "misses": 1}
        if spot and "MaxPrice" in spot:
            extra["ceiling"] = Decimal(spot["MaxPrice"]) + catalogue.ADDRESS_USD
            if extra["ceiling"] < (host.spot_price or 0):
                raise Refusal("SpotMaxPriceTooLow", "Your price is lower than the Spot price")
        guest = aws_guest.set_up(body.get("UserData", ""), self.url)
        rules = (rule for rule in group["rules"] if "IpRanges" in rule)
        ports = [f"{rule['FromPort']}/{rule['IpProtocol']}" for rule in rules]
        rental = _buying(
            lambda: self.market.rent(
                account,
                host,
                kind,
                id=f"{region}/i-{secrets.token_hex(9)[:17]}",
                label=tags.get("gpusched"),
                disk_gb=int(device["Ebs"]["VolumeSize"]),
                user=guest.user,
                ssh_keys=list(guest.ssh_keys),
                sshd="22/tcp" in ports,
                ports=ports,
                onstart=guest.script,
                extra=extra,
            )
        )
        notice = str(_notice_file(self.market, rental))
        rental.onstart_env = {"VM_KEY": rental.key, "NOTICE_FILE": notice}
        return rental

    def _check_launch(self, account: Account, region: str, body: Json) -> None:
        placement = body.get("Placement", {}).get("GroupName")
        if placement and (region, placement) not in account.extra.get("placement groups", ()):
            raise Refusal("InvalidPlacementGroup.Unknown", f"{placement} is unknown")
        if body["ImageId"] != catalogue.image_of(region):
            raise Refusal("InvalidAMIID.NotFound", "The image id does not exist")
        if int(body["BlockDeviceMapping"][0]["Ebs"]["VolumeSize"]) < catalogue.IMAGE_GB:
            raise Refusal("InvalidBlockDeviceMapping", "The volume is smaller than the snapshot")
        if "InstanceMarketOptions" in body and _stops_on_shutdown(body):
            raise Refusal("InvalidParameterCombination", "A one-time Spot Instance cannot stop")
        if any(len(value) > 256 for value in _tags(body, "instance").values()):
            raise Refusal("InvalidParameterValue", "A tag value exceeds 256 characters")
        if "no-quota" in self.market.quirks:
            raise Refusal("VcpuLimitExceeded", "You have requested more vCPUs than your limit of 0")

    def _find(self, account: Account, region: str, body: Json) -> Rental:
        (instance_id,) = body["InstanceId"]
        rental = self.market.find(account, f"{region}/{instance_id}")
        rental = rental or self.market.find(account, instance_id.removeprefix("i-"))
        if rental is None or not self._is_visible(rental):
            raise Refusal("InvalidInstanceID.NotFound", f"{instance_id} does not exist")
        return rental

    def _is_visible(self, rental: Rental) -> bool:
        now = time.time()
        is_forgotten = now > (rental.ended_at or now) + LISTED_AFTER_END_S
        return rental.created_at <= now - self.market.listing_delay_s and not is_forgotten

    def instances(self, account: Account, region: str, body: Json) -> Json:
        if "InstanceId" not in body:
            rentals = [
                rental
                for rental in self.market.rentals.values()
                if rental.account is account
                and rental.host.extra["zone"][:-1] == region
                and self._is_visible(rental)
                and _passes(body, instance_state_name=_state(rental))
                and not _is_left_out(rental)
            ]
        elif "MaxResults" in body:
            raise Refusal("InvalidParameterCombination", "MaxResults excludes InstanceIds")
        else:
            rentals = [self._find(account, region, body)]
            if _is_missed(rentals[0].extra):
                raise Refusal("InvalidInstanceID.NotFound", "The instance does not exist")
        rows = [{"instancesSet": [_instance(rental)]} for rental in rentals]
        return self._page(body, "reservationSet", rows)

    def start(self, account: Account, region: str, body: Json) -> Json:
        rental = self._find(account, region, body)
        if _state(rental) not in ("pending", "running", "stopped"):
            raise Refusal("IncorrectInstanceState", "The instance cannot be started in its state")
        _buying(lambda: self.market.start(rental))
        return _state_change(rental)

    def terminate(self, account: Account, region: str, body: Json) -> Json:
        rental = self._find(account, region, body)
        self.market.end(rental)
        return _state_change(rental)

    def power_off(self, caller: Caller) -> Reply:
        if rental := caller.rental:
            stops = _stops_on_shutdown(rental.extra["request"])
            self.market.change(rental, "stopped" if stops else "ended", "self")
        return {}


def _buying(buy: Callable[[], T]) -> T:
    try:
        return buy()
    except SoldOut:
        raise Refusal("InsufficientInstanceCapacity", "There is no capacity", 500) from None
    except EmptyBalance:
        raise Refusal("Blocked", "This account is currently blocked") from None


def _stops_on_shutdown(body: Json) -> bool:
    usual = "terminate" if "InstanceMarketOptions" in body else "stop"
    return bool(body.get("InstanceInitiatedShutdownBehavior", usual) == "stop")


def _passes(body: Json, **fields: str) -> bool:
    """Whether these fields meet the request's filters. An unknown filter is a KeyError."""
    return all(
        any(fnmatchcase(fields[each["Name"].replace("-", "_")], value) for value in each["Value"])
        for each in body.get("Filter", [])
    )


def _is_missed(thing: Json) -> bool:
    thing["misses"] = thing.get("misses", 0) - 1
    return bool(thing["misses"] >= 0)


def _is_left_out(rental: Rental) -> bool:
    left_out = rental.listings_to_miss > 0
    rental.listings_to_miss -= left_out
    return left_out


def _tags(body: Json, resource: str) -> dict[str, str]:
    sets = (each for each in body.get("TagSpecification", []) if each["ResourceType"] == resource)
    return {tag["Key"]: tag["Value"] for each in sets for tag in each["Tag"]}


def _tag_set(tags: dict[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in tags.items()]


def _state(rental: Rental) -> str:
    """EC2 still calls an instance on a broken host "running"."""
    since_s = time.time() - (rental.ended_at or rental.stopped_at or 0)
    if rental.state in ("ended", "stopped") and since_s < CHANGING_S:
        return "shutting-down" if rental.ended_at else "stopping"
    return STATES.get(rental.state, "running")


def _instance_id(rental: Rental) -> str:
    return rental.id.partition("/")[2] or f"i-{rental.id}"


def _state_change(rental: Rental) -> Json:
    change = {"instanceId": _instance_id(rental), "currentState": {"name": _state(rental)}}
    return {"instancesSet": [change]}


def _instance(rental: Rental) -> Json:
    sent, state = rental.extra.get("request", {}), _state(rental)
    tags = rental.extra.get("tags") or {"gpusched": rental.label or ""}
    is_public = sent.get("NetworkInterface", [{}])[0].get("AssociatePublicIpAddress") == "true"
    transition = "User initiated" if rental.reason else ""
    if rental.ended_at and rental.reason != "self":  # a shutdown from inside gets no time
        transition += time.strftime(" (%F %T GMT)", time.gmtime(rental.ended_at))
    code = REASONS.get(rental.reason, "Server.InternalError")
    return {
        "instanceId": _instance_id(rental),
        "instanceType": catalogue.type_of(rental.host),
        "instanceState": {"name": state},
        "instanceLifecycle": "spot" if rental.kind == "spot" else None,
        "placement": {"availabilityZone": rental.host.extra["zone"]},
        "clientToken": sent.get("ClientToken", ""),
        "launchTime": rfc3339(int(rental.restarted_at or rental.created_at)),
        "reason": transition,
        "stateReason": {"code": code, "message": code} if rental.reason else None,
        "ipAddress": "127.0.0.1" if state == "running" and is_public else None,
        "privateIpAddress": None if rental.ended_at else "127.0.0.1",
        "tagSet": _tag_set(tags | {"gpusched-ssh-port": str(rental.ssh_port or "")}),
    }


WIRE = AwsWire

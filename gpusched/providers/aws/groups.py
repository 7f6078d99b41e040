"""The security groups and placement groups that a machine is launched into. They cost nothing.

AWS deletes neither while a machine is in it, so a teardown cannot. Machines with the same needs
therefore share a group that stays. Only a job with several nodes has a security group of its own,
which a later such job deletes.
"""

import time
from contextlib import suppress

from pydantic import Field

from gpusched.providers.aws.api import Api, Json, Reply, filters
from gpusched.providers.aws.errors import Duplicate
from gpusched.providers.base import Declined, ProviderError, Purchase, fingerprint

MADE_AT = "gpusched-made-at"
NODES = "gpusched-nodes-"
SPARED_S = 3600  # a new group may be about to get its first machine


class _Group(Reply):
    group_id: str
    ip_permissions: list[Json] = Field(default_factory=list)
    tags: dict[str, str] = Field(default_factory=dict)


def security_group(ec2: Api, vpc: str, purchase: Purchase) -> str:
    """The id of a group that opens SSH and the job's ports to all, and the rest to its nodes."""
    ports, gang = sorted({"22/tcp", *purchase.spec.ports}), purchase.gang
    name = NODES + gang.labels[0] if gang else f"gpusched-{fingerprint(' '.join(ports))}"
    if gang and gang.rank == 0:
        with suppress(ProviderError):
            _delete_unused(ec2, vpc)
    group = next(iter(_find(ec2, vpc, name)), None) or _create(ec2, vpc, name)
    if not group.ip_permissions:  # they are added in one call, so there are all or none
        rules = [_open_to_all(port) for port in ports]
        if gang:
            rules.append({"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group.group_id}]})
        with suppress(Duplicate):
            ec2.call("AuthorizeSecurityGroupIngress", GroupId=group.group_id, IpPermissions=rules)
    return group.group_id


def placement_group(ec2: Api, zone: str, instance_type: str) -> str:
    """The name of a group that puts machines of one type close together."""
    name = f"gpusched-{zone}-{instance_type}"
    with suppress(Duplicate):
        ec2.call("CreatePlacementGroup", GroupName=name, Strategy="cluster")
    return name


def _open_to_all(port: str) -> Json:
    number, protocol = port.split("/")
    return {
        "IpProtocol": protocol,
        "FromPort": int(number),
        "ToPort": int(number),
        "IpRanges": [{"CidrIp": "0.0.0.0/0"}],
    }


def _find(ec2: Api, vpc: str, name: str) -> list[_Group]:
    wanted = filters(vpc_id=[vpc], group_name=[name])
    rows = ec2.rows("DescribeSecurityGroups", "SecurityGroups", Filters=wanted)
    return [ec2.read(_Group, row) for row in rows]


def _create(ec2: Api, vpc: str, name: str) -> _Group:
    tags = [{"Key": MADE_AT, "Value": str(int(time.time()))}]
    try:
        made = ec2.call(
            "CreateSecurityGroup",
            GroupName=name,
            Description="Machines rented by gpusched",
            VpcId=vpc,
            TagSpecifications=[{"ResourceType": "security-group", "Tags": tags}],
        )
    except Duplicate:  # another worker was quicker
        if found := _find(ec2, vpc, name):
            return found[0]
        raise
    return ec2.read(_Group, made)


def _delete_unused(ec2: Api, vpc: str) -> None:
    for group in _find(ec2, vpc, f"{NODES}*"):
        made_at = group.tags.get(MADE_AT, "")
        if made_at.isdecimal() and time.time() - int(made_at) > SPARED_S:
            with suppress(Declined):  # it is in use
                ec2.call("DeleteSecurityGroup", GroupId=group.group_id)

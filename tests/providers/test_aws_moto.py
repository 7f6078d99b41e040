"""The adapter against moto, an imitation of AWS that others wrote, with AWS's own instance types.

moto invents a public address for each instance, so nothing here may connect to a machine.
"""

from dataclasses import replace
from decimal import Decimal

import pytest

from gpusched.placement import gpus
from gpusched.plugin.testing import open_adapter, purchase_of
from gpusched.providers import aws
from gpusched.providers.aws import groups, prices
from gpusched.providers.aws.api import filters
from gpusched.providers.base import Gang, OfferQuery

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def provider():
    """moto has neither a price list nor the GPU image."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    config = {"regions": "us-east-1", "url": url, "access_key_id": "x1", "secret_access_key": "x2"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prices, "on_demand", lambda _, __, types: dict.fromkeys(types, Decimal(1)))
        patch.setattr(prices, "disk", lambda *_: Decimal("0.0001"))
        provider = open_adapter(aws.PLUGIN, **config)
        provider._context = replace(provider._context, timeout_s=200)
        ec2 = provider._region("us-east-1").ec2
        images = ec2.rows("DescribeImages", "Images", Owners=["amazon"])
        image = next(each["ImageId"] for each in images if each["RootDeviceType"] == "ebs")
        provider._config = provider._config.model_copy(update={"image": image})
        provider._regions.clear()
        yield provider
    server.stop()


@pytest.fixture(scope="module")
def offers(provider):
    return provider.offers([OfferQuery()]).offers


def test_real_instance_types_become_gpus_that_we_know(offers):
    cards = {
        offer.details["instance_type"].partition(".")[0]: gpus.canonical(offer.gpu, offer.vram_gb)
        for offer in offers
    }
    expected = {"g4dn": "T4", "g5": "A10G", "g6": "L4", "g6e": "L40S", "p5": "H100 SXM"}
    expected |= {"p4d": "A100 40GB SXM", "p4de": "A100 80GB SXM", "p6-b200": "B200"}
    assert expected.items() <= cards.items()
    assert all(map(gpus.is_known, cards.values())), cards
    assert not cards.keys() & {"g6f", "gr6f", "g5g", "g4ad", "p3", "p3dn"}


@pytest.mark.parametrize("kind", ["on-demand", "spot"])
def test_a_machine_is_launched_listed_and_ended(provider, offers, kind):
    offer = replace(next(each for each in offers if each.gpu == "T4"), kind=kind)
    purchase = purchase_of(offer, disk_gb=120, max_price=2, ports=["8080/tcp"])
    machine_id = provider.create(purchase).machine_id

    (machine,) = provider.machines()
    assert (machine.id, machine.label, machine.state) == (machine_id, purchase.label, "running")
    assert machine.private_address and list(machine.ports) == ["8080/tcp"]
    ec2, ours = provider._region("us-east-1").ec2, filters(**{"tag:gpusched": [purchase.label]})
    (volume,) = ec2.rows("DescribeVolumes", "Volumes", Filters=ours)
    assert (volume["Size"], volume["VolumeType"]) == (120, "gp3")

    provider.terminate(machine_id)
    assert provider.machine(machine_id).state == "gone" and provider.machines() == []
    assert provider.machine("us-east-1/i-0123456789abcdef0") is None


def test_a_jobs_nodes_share_a_group_that_is_open_to_itself(provider, offers):
    ec2 = provider._region("us-east-1").ec2
    vpc = provider._region("us-east-1").catalogue().subnets[offers[0].network].vpc_id
    gangs = (Gang(rank=rank, labels=["gs-a", "gs-b"], first_machine_id=None) for rank in (0, 1))
    purchases = (replace(purchase_of(offers[0]), gang=gang) for gang in gangs)
    (group_id,) = {groups.security_group(ec2, vpc, purchase) for purchase in purchases}

    (group,) = ec2.rows("DescribeSecurityGroups", "SecurityGroups", GroupIds=[group_id])
    rules = {rule["IpProtocol"]: rule for rule in group["IpPermissions"]}
    assert rules["tcp"]["FromPort"] == 22 and not rules["-1"]["IpRanges"]
    assert [pair["GroupId"] for pair in rules["-1"]["UserIdGroupPairs"]] == [group_id]

from decimal import Decimal

import pytest

from gpusched.plugin.testing import finish
from gpusched.providers.base import OfferUnavailable, ProviderError
from gpusched.providers.registry import open_pool
from tests.pools.support import AWKWARD, login, pool
from tests.support.servers import free_port
from tests.support.sshd import ssh_servers


def lab(servers, **fields):
    fields = {"type": "ssh", "hosts": "127.0.0.1", **login(servers, jump=False), **fields}
    return open_pool("lab", pool(**fields))


def test_a_host_takes_from_the_pool_what_it_does_not_say():
    big = {"host": "big", "port": 2222, "slots": ["0,1", ""], "gpu": "A100", "vram_gb": 80}
    settings = pool(type="ssh", hosts=["ws", big], slots="0 0", gpu="T4", usd_per_hour="0.1")
    offers = open_pool("lab", settings).offers([]).offers
    assert [(o.claims, o.gpu, o.gpu_count, o.vram_gb) for o in offers] == [
        (("ws:0#1",), "T4", 1, None),
        (("ws:0#2",), "T4", 1, None),
        (("big:2222:0#1", "big:2222:1#1"), "A100", 2, 80),
        (("big:2222:cpu#1",), None, 0, None),
    ]
    assert {offer.rent_usd_per_hour for offer in offers} == {Decimal("0.1")}


def test_an_alias_in_the_users_ssh_config_is_enough(servers, bench):
    settings = pool(type="ssh", hosts="target", slots="3", ssh_config=str(servers.config_file))
    assert bench.run(open_pool("lab", settings), "echo $CUDA_VISIBLE_DEVICES").log == b"3\n"


def test_a_host_that_is_down_costs_only_its_own_slots(servers, bench):
    provider = lab(servers, hosts=[{"host": "127.0.0.1", "port": free_port()}, "127.0.0.1"])
    down, up = provider.offers([]).offers
    with pytest.raises(OfferUnavailable, match="Connection refused"):
        bench.buy(provider, down)
    assert bench.run(provider, "true", up).exit_code == 0


@pytest.mark.parametrize("clean_up", [True, False])
def test_clean_up_takes_only_the_runs_own_files(servers, bench, clean_up):
    name = f"{AWKWARD} $(touch pwned)|{clean_up}"
    folder = servers.home / name
    folder.mkdir()
    (folder / "thesis").touch()
    held = bench.buy(lab(servers, folder=name, clean_up=clean_up))
    assert finish(bench.start(held, "touch result")).exit_code == 0
    held.end()
    assert bool(list(folder.rglob("result"))) != clean_up
    assert (folder / "thesis").exists()


def test_a_job_is_ended_after_an_outage_and_a_change_of_settings(bench):
    with ssh_servers() as servers:
        held = bench.buy(lab(servers))
        _, sleeper = bench.sleep(held)
        servers.target.stop()
        for call in (held.provider.terminate, held.provider.machine):
            with pytest.raises(ProviderError):
                call(held.id)
        assert sleeper.processes()

        servers.target.start()
        changed = lab(servers, hosts="localhost", folder="elsewhere")
        assert changed.machine(held.id) == held.described
        assert changed.terminate(held.id)
        assert not sleeper.processes()
        bench.end_all()

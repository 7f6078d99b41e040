"""Vast's own client as an outside check of the sandbox's wire format."""

import json
import os
import subprocess
from decimal import Decimal

from tests.support.needs import need


def test_vastai_searches_creates_lists_and_destroys(sandbox, market, tmp_path):
    program = need(os.environ.get("GPUSCHED_TEST_VASTAI") or "vastai", package="vastai==1.9.1")
    # The client asks VAST_URL for GPU names as it starts, whatever --url says.
    env = {
        "PATH": os.environ["PATH"],
        "VAST_URL": sandbox.url,
        "VAST_API_KEY": market.account.key,
        "VASTAI_NO_UPDATE_CHECK": "1",
        "NO_PROXY": "127.0.0.1",
        "HOME": str(tmp_path),
        **{f"XDG_{part}_HOME": str(tmp_path / part) for part in ("CONFIG", "CACHE", "STATE")},
    }

    def vastai(*words):
        argv = [program, *words, "--raw"]
        return subprocess.run(argv, env=env, capture_output=True, check=True, timeout=120).stdout

    host = market.add("0.30", spot="0.20")
    market.add("0.10", gpu="RTX 3060")
    market.add("0.90")

    (offer,) = json.loads(vastai("search", "offers", "gpu_name=RTX_4090 num_gpus=1 dph<0.5"))
    assert (str(offer["id"]), offer["dph_base"]) == (host.id, 0.3)

    options = ["--image", "ubuntu", "--disk", "30", "--label", "mine", "--ssh", "--direct"]
    created = json.loads(vastai("create", "instance", host.id, *options, "--bid_price", "0.25"))
    (rental,) = sandbox.ledger.live()
    assert (rental.id, rental.kind) == (str(created["new_contract"]), "spot")
    assert (rental.rent, rental.disk_gb) == (Decimal("0.25"), 30)

    (instance,) = json.loads(vastai("show", "instances"))
    assert (instance["label"], instance["actual_status"]) == ("mine", "running")

    vastai("destroy", "instance", rental.id, "-y")
    assert sandbox.ledger.live() == []

"""The package in acme/ is installed with pip, and works with no change to gpusched."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import until

PACKAGE = Path(__file__).with_name("acme")
serving = runpy.run_path(PACKAGE / "gpusched_acme/fake.py")["serving"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    offline = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", site, PACKAGE]
    subprocess.run(install, check=True)
    return site


def test_it_imports_only_the_public_modules():
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (gpusched\b[\w.]*)", text, re.MULTILINE))
    assert imported == {"gpusched.plugin", "gpusched.plugin.testing"}


def test_it_passes_the_contract(site, tmp_path):
    (tmp_path / "test_acme.py").write_text((PACKAGE / "contract.py").read_text())
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "12 passed" in done.stdout, done.stdout + done.stderr


def test_workers_run_jobs_on_it_beside_a_broken_plugin(site, declare, make_stack, tmp_path):
    declare("faulty", "import a_missing_library", faulty="PLUGIN")
    with serving(tmp_path) as market, serving(tmp_path) as rack:
        path = os.pathsep.join(map(str, (site, declare.site)))
        stack = make_stack({"GPUSCHED_ACME_URL": market.url}, cooldown=0.1)
        stack.env |= {"PYTHONPATH": path, "ACME_API_KEY": market.key}
        del stack.own_env["GPUSCHED_ACME_URL"]  # this process, which only reads, lacks the plugin
        stack.client.migrate()
        (stack.home / "config.toml").write_text(
            'providers = ["acme", "rack", "old", "faulty", "local"]\nfaulty_url = "x"\n'
            f'[pools.rack]\ntype = "acmerack"\nurl = "{rack.url}"\napi_key = "{rack.key}"\n'
            '[pools.old]\ntype = "faulty"\n'
        )
        stack.start()
        jobs = {
            "acme": {
                "command": "env; [ $GPUSCHED_ATTEMPT = 2 ] || sleep 100",
                "max_price": 1,
                "placement": {"probe_gpu": False},
            },
            "rack": {"command": "env"},
            "local": {"command": "env", "gpu_count": 0},
        }
        ids = {}
        for name, fields in jobs.items():
            (stack.work / "job.json").write_text(json.dumps({"providers": [name], **fields}))
            added = stack.cli("add", "job.json", "--json")
            ids[name] = json.loads(added.stdout)["id"]
            assert "faulty cannot be used" in added.stderr and "a_missing_library" in added.stderr
        stack.event(ids["acme"], "started")
        market.preempt()

        ends = {n: [o["end_reason"] for o in stack.ended(id)["orders"]] for n, id in ids.items()}
        assert ends == {
            "acme": ["preempted", "completed"],
            "rack": ["completed"],
            "local": ["completed"],
        }
        until(lambda: not market.live() and not rack.live(), what="the machines to be deleted")
        assert all("GPUSCHED_JOB_ID" in stack.log(each) for each in ids.values())
        for key, name in ((market.key, "ACME_API_KEY"), (rack.key, "pools.rack.api_key")):
            (stack.work / "notes.txt").write_text(key)
            refused = stack.cli("add", "--command=true", "--inputs=notes.txt", code=2)
            assert name in refused.stderr and key not in refused.stderr
            assert key not in stack.logs()
            for file in stack.home.rglob("*"):
                if file.is_file() and file.name != "config.toml" and "broker" not in file.parts:
                    assert key.encode() not in file.read_bytes(), file

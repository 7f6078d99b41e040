import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from gpusched import discovery
from gpusched.providers import registry
from gpusched.providers.base import AuthError
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.settings import load_settings

MARKETS = ("vast", "runpod", "clore", "shadeform", "gcp", "aws")
PLUGIN = """
from gpusched.plugin import ApiKey, Plugin, ProviderConfig

class Config(ProviderConfig):
    api_key: ApiKey
    url: str = ""

class Keyless(ProviderConfig):
    pass

def adapter(config, context):
    import a_missing_library

def named(name, config=Config):
    return Plugin(name=name, config=config, adapter=adapter)

GOOD, TWIN, VAST, DATABASE = map(named, ["good", "twin", "vast", "database"])
KEYLESS = named("keyless", Keyless)
"""


@pytest.fixture
def rediscover(declare, monkeypatch):
    def rediscover():
        monkeypatch.syspath_prepend(declare.site)
        found = discovery.installed.__wrapped__()
        monkeypatch.setattr(discovery, "installed", lambda: found)
        return found

    return rediscover


def test_every_built_in_provider_has_its_entry_point():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    plugins = discovery.installed().plugins.values()
    expected = {each.name: f"{each.config.__module__}:PLUGIN" for each in plugins}
    assert project["entry-points"][discovery.GROUP] == expected


def test_an_install_whose_metadata_is_outdated_still_has_every_provider(rediscover, monkeypatch):
    monkeypatch.setattr(discovery, "distributions", list)
    assert rediscover().warnings == []
    assert discovery.markets() == MARKETS
    assert list(discovery.pool_types()) == ["ssh", "slurm", "sge", "kubernetes"]


def test_a_bad_plugin_is_named_and_the_others_are_kept(declare, rediscover):
    declare("first", PLUGIN, good="GOOD", twin="TWIN", vast="VAST", keyless="KEYLESS")
    declare("second", PLUGIN, twin="TWIN", misnamed="GOOD", other="Config")
    declare("exits", "raise SystemExit('no licence')", exits="PLUGIN")
    found = rediscover()

    assert discovery.markets() == (*MARKETS, "good")
    assert found.plugins["vast"].config.__module__ == "gpusched.providers.vast"
    assert "first:VAST is ignored, since vast is a built-in provider" in found.warnings
    reasons = {
        "exits": "no licence",
        "keyless": "a required field",
        "misnamed": "one name",
        "other": "not a gpusched.plugin.Plugin",
        "twin": "both first:TWIN and second:TWIN",
    }
    assert found.broken.keys() == reasons.keys()
    for name, reason in reasons.items():
        with pytest.raises(AuthError, match=reason):
            registry.open_provider(name, load_settings(providers=[name]), NoRateLimiter())


def test_a_plugins_settings_and_secrets_are_known_without_its_adapter(declare):
    declare("mine", PLUGIN, good="GOOD", database="DATABASE")
    script = """if True:
        import json, sys
        from gpusched import discovery, plugin
        from gpusched.providers import registry
        from gpusched.settings import is_ours, load_settings, worker_environment
        from gpusched.settings.warnings import warn_about_settings

        settings = load_settings(good_api_key="s3cret-key")
        warn_about_settings()
        found = {
            "loaded": [m for m in sys.modules if m == "requests" or m.endswith(".adapter")],
            "hidden": is_ours("GOOD_API_KEY") and "s3cret-key" not in repr(settings),
            "masked": settings.private_values(),
            "passed on": "s3cret-key" in str(worker_environment(settings, ["good_api_key"])),
            "broken": list(discovery.installed().broken),
        }
        try:
            registry.open_provider("good", settings, None)
        except plugin.AuthError as error:
            print(json.dumps(found | {"error": str(error)}))
    """
    env = os.environ | {"PYTHONPATH": str(declare.site), "GPUSCHED_GOOD_ULR": "x"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "No module named 'a_missing_library'" in found.pop("error")
    assert found == {
        "loaded": [],
        "hidden": True,
        "masked": ["s3cret-key"],
        "passed on": True,
        "broken": ["database"],
    }
    assert "already has a setting database_url" in done.stderr
    assert "did you mean GPUSCHED_GOOD_URL?" in done.stderr

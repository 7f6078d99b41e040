"""Finds the installed provider plugins, without importing their adapters."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, distributions
from pathlib import Path

from gpusched.discovery.plugins import Capabilities, Plugin, ProviderConfig

GROUP = "gpusched.providers"  # also the package that holds the built-in plugins
_POOL = Capabilities(rents=False, bills_while_booting=False)


@dataclass
class Installed:
    plugins: dict[str, Plugin] = field(default_factory=dict)  # in the default order
    broken: dict[str, str] = field(default_factory=dict)  # why each of these cannot be used
    warnings: list[str] = field(default_factory=list)

    def reject(self, name: str, reason: str) -> None:
        self.plugins.pop(name, None)
        self.broken[name] = f"the provider plugin {name} cannot be used: {reason}"
        self.warnings.append(f"{self.broken[name]}; repair or uninstall it")


@cache
def installed() -> Installed:
    """Never raises for a broken plugin, since other providers' rentals must still be ended."""
    found = Installed()
    targets = _entry_points()
    # An editable install's metadata is not updated by `git pull`, so it may lack built-in plugins.
    for package in Path(__file__).parents[1].glob("providers/*/__init__.py"):
        target = f"{GROUP}.{package.parent.name}:PLUGIN"
        plugin = EntryPoint("", target, GROUP).load()
        found.plugins[plugin.name] = plugin
        for other in sorted(targets.pop(plugin.name, set()) - {target}):
            found.warnings.append(f"{other} is ignored, since {plugin.name} is a built-in provider")
    for name, (target, *others) in sorted((name, sorted(each)) for name, each in targets.items()):
        if others:
            found.reject(name, f"both {target} and {others[0]} have that name")
            continue
        try:
            found.plugins[name] = _checked(name, EntryPoint(name, target, GROUP).load())
        except (Exception, SystemExit) as error:
            found.reject(name, f"{target}: {type(error).__name__}: {error}")
    found.plugins = dict(sorted(found.plugins.items(), key=lambda item: (item[1].order, item[0])))
    return found


def _entry_points() -> dict[str, set[str]]:
    """Targets by name. `entry_points()` parses those of every package, at three times the cost."""
    targets = defaultdict(set)
    for distribution in distributions():
        if f"[{GROUP}]" in (distribution.read_text("entry_points.txt") or ""):
            for entry_point in distribution.entry_points.select(group=GROUP):
                targets[entry_point.name].add(entry_point.value)
    return targets


def _checked(name: str, plugin: object) -> Plugin:
    if not isinstance(plugin, Plugin):
        raise TypeError("it is not a gpusched.plugin.Plugin")
    if plugin.name != name or not re.fullmatch(r"[a-z][a-z0-9]{1,19}", name):
        raise ValueError("give it and its entry point one name, of 2 to 20 of a-z and 0-9")
    fields, rents = plugin.config.model_fields, plugin.capabilities.rents
    if not isinstance(plugin.order, int) or plugin.capabilities.on_worker_host:
        raise ValueError("order must be an integer, and on_worker_host is for built-in providers")
    if plugin.is_pool_type:
        if rents or "type" not in fields or fields["type"].default != name:
            raise ValueError(f'a pool type needs rents=False and the field `type = "{name}"`')
    elif not issubclass(plugin.config, ProviderConfig):
        raise TypeError("its config is neither a ProviderConfig nor a PoolConfig")
    elif not rents or not any(each.is_required() for each in fields.values()):
        raise ValueError("a market needs rents=True and a required field, such as api_key")
    plugin.config.model_rebuild()
    return plugin


def providers() -> dict[str, Plugin]:
    """The plugins that are each one provider of the same name: all but the pool types."""
    return {name: each for name, each in installed().plugins.items() if not each.is_pool_type}


def pool_types() -> dict[str, Plugin]:
    return {name: each for name, each in installed().plugins.items() if each.is_pool_type}


def markets() -> tuple[str, ...]:
    return tuple(name for name, each in installed().plugins.items() if each.capabilities.rents)


def capabilities(provider: str) -> Capabilities:
    """By a provider's name, with no settings. Any pool gets what all pools have in common."""
    plugin = installed().plugins.get(provider)
    return _POOL if plugin is None or plugin.is_pool_type else plugin.capabilities

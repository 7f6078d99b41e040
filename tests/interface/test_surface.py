"""What users' programs may rely on. Lines may be added to surface.txt, and never taken out.

python -m tests.interface.test_surface > tests/interface/surface.txt
"""

import dataclasses
import inspect
from pathlib import Path

import click

import gpusched
from gpusched import cli, compat, plugin, protocol
from gpusched.api.app import ROUTES
from gpusched.plugin import testing
from gpusched.settings import Settings
from gpusched.spec import Cluster, JobSpec, Placement


def parameters(name, function):
    yield f"python {name}"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        where = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {position}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name != "self":
            yield f"python {name}({each.name}{where}{default})"


def python_names():
    for module in (gpusched, compat):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
    for kind in (gpusched.Client, *(getattr(compat, name) for name in compat.__all__)):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                yield from parameters(f"{kind.__name__}.{name}", method)


def plugin_names():
    for module in (plugin, testing):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
            value = getattr(module, name)
            if dataclasses.is_dataclass(value):
                yield from (f"python {name}.{each.name}" for each in dataclasses.fields(value))
            elif inspect.isfunction(value):
                yield from parameters(name, value)
    yield from (f"python StopCause.{cause.name}" for cause in plugin.StopCause)
    for kind, names in (
        (plugin.Provider, vars(plugin.Provider)),
        (plugin.Transport, vars(plugin.Transport)),
        (plugin.ApiClient, ["__init__", "call", "check", "json", "read"]),
        (plugin.RateLimiter, ["take", "hold"]),
        (plugin.PoolConfig, ["key_files"]),
    ):
        for name in names:
            if inspect.isfunction(method := getattr(kind, name, None)):
                yield from parameters(f"{kind.__name__}.{name}", method)


def commands(command, path):
    yield f"command {path}"
    for parameter in command.params:  # without the flags that are a job's fields
        if isinstance(parameter, click.Option):
            yield from (
                f"command {path} {flag}" for flag in parameter.opts + parameter.secondary_opts
            )
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def surface():
    from gpusched.web.app import make_app
    from workers.tasks import app, runtime

    yield from python_names()
    yield from plugin_names()
    yield from commands(cli.gpusched, "gpusched")
    yield from (f"task {name}" for name in app.tasks if name.startswith("gpusched."))
    yield from (f"setting {name}" for name in Settings.model_fields)
    routes = make_app(runtime, "127.0.0.1").url_map.iter_rules()
    yield from (f"route {rule.rule}" for rule in routes)
    for route in ROUTES:
        for method in getattr(route, "methods", ["WEBSOCKET"]):
            yield f"route {method} {route.path}"
            yield from (
                f"route {method} {route.path}?{p.alias}" for p in route.dependant.query_params
            )
    for name, model in vars(protocol).items():
        if inspect.isclass(model) and issubclass(model, protocol.Request):
            yield from (f"request {name}.{field}" for field in model.model_fields)
    # A stored job leaves its defaults out, so they are part of the stored format.
    defaults = JobSpec(command="true").model_dump(mode="json")
    for table, model in (("", JobSpec), ("placement", Placement), ("cluster", Cluster)):
        for name in model.model_fields.keys() - {"command", "placement", "cluster"}:
            yield f"field {table}{table and '.'}{name} = {defaults.get(table, defaults)[name]!r}"


def test_the_public_surface_is_the_listed_one():
    listed = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    found = set(surface())

    assert sorted(listed - found) == [], "users rely on these"
    assert sorted(found - listed) == [], "list these, or make them private"


def test_every_setting_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()

    assert [n for n in Settings.model_fields if f"`{n.upper()}`" not in manual] == ["pools"]


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))

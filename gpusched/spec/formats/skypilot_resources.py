"""The `resources` of a SkyPilot task, with their alternatives."""

from collections.abc import Mapping
from typing import Any

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.formats.conversion import Conversion, Table, boolean
from gpusched.spec.formats.resources import gigabytes, gpus, lower_bound, number, tidy
from gpusched.spec.units import shown

DEFAULT_DISK_GB = 256
MAX_ALTERNATIVES = 1000
_MAY_DIFFER = ("gpu", "clouds", "kind")
_COUNTRIES = "gpusched chooses places by country; pass --regions"
_IGNORED = {
    **dict.fromkeys(("region", "zone"), _COUNTRIES),
    **dict.fromkeys(("disk_tier", "network_tier"), "the markets have no such tiers"),
    "ports": "they would be open to everyone; use `gpusched forward`, or pass --ports",
    "labels": "gpusched puts its own label on a rental",
    "autostop": "a rental ends when its job does",
    "priority": "gpusched has four priorities; pass --priority",
}
_REFUSED = {
    "instance_type": "gpusched chooses by what a job needs; give accelerators, cpus and memory",
    "accelerator_args": "gpusched rents no TPUs",
    "candidates": "is obsolete in SkyPilot; write any_of",
}


def convert(job: Conversion, given: object) -> None:
    """Keeps the alternatives that differ from the first only in GPU model, cloud or spot."""
    first, *others = (_read(each, job.notes) for each in _alternatives(given))
    kept = [first, *(each for each in others if _fixed(each) == _fixed(first))]
    if len(kept) <= len(others):
        job.notes.append(
            "resources: alternatives that differ from the first in more than the GPU model, the"
            " cloud or use_spot are ignored"
        )
    kinds = {each["kind"] for each in kept}
    job.set(
        gpu=_any_of(kept, "gpu"),
        **_fixed(first),
        kind="any" if kinds == {"spot", "on-demand"} else first["kind"],
    )
    job.set_providers("resources", _any_of(kept, "clouds"))
    job.set_disk(first["disk_gb"], DEFAULT_DISK_GB)


def _fixed(needs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in needs.items() if name not in _MAY_DIFFER}


def _any_of(alternatives: list[dict[str, Any]], name: str) -> list[str]:
    """Empty, which means any, if one of them names none."""
    lists = [each[name] for each in alternatives]
    return list(dict.fromkeys(word for each in lists for word in each)) if all(lists) else []


def _alternatives(given: object) -> list[dict[str, Any]]:
    """Each has the outer fields too, and at most one accelerator."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"resources: expected a table, not {shown(given)}")
    outer = dict(given or {})
    tables = [t for key in ("any_of", "ordered") for t in f.listed(outer.pop(key, None) or [])]
    found: list[dict[str, Any]] = []
    for table in tables or [{}]:
        if not isinstance(table, Mapping):
            raise InputError(f"resources: an alternative is a table, not {shown(table)}")
        merged = outer | dict(table)
        accelerators = merged.pop("accelerators", None) or merged.pop("gpus", None)
        if isinstance(accelerators, Mapping):  # YAML reads a set as keys with no values
            accelerators = [f"{k}:{n}" if n else k for k, n in accelerators.items()]
        if len(found) + len(f.listed(accelerators)) > MAX_ALTERNATIVES:
            raise InputError(f"resources: has over {MAX_ALTERNATIVES:,} alternatives")
        found += [merged | {"accelerators": each} for each in f.listed(accelerators or None)]
    return found


def _read(given: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    table = Table(given, "resources", notes)
    needs = table.take(
        "accelerators", lambda value: gpus(value, "resources.accelerators", notes).job_fields()
    ) or {"gpu": [], "gpu_count": 0}
    cpus = table.take("cpus", lambda value: lower_bound(value, number, "resources.cpus", notes))

    def memory_gb(value: object) -> float | None:
        text = f.text(value)
        if not text.endswith("x"):
            return lower_bound(text, gigabytes, "resources.memory", notes)
        if not cpus:
            raise InputError("is a multiple of cpus, which is not given")
        return tidy(number(text[:-1]) * cpus)

    cloud, _, region = (table.take("infra", f.text) or table.take("cloud", f.text) or "").partition(
        "/"
    )
    if region.strip("*/"):
        table.note("infra", f"its region is ignored, since {_COUNTRIES}")
    needs |= {
        "cpus": cpus,
        "memory_gb": table.take("memory", memory_gb),
        "disk_gb": table.take("disk_size", gigabytes),
        "image": table.take("image_id", _image),
        "max_price": table.take("max_hourly_cost", f.text),
        "retries": _retries(table),
        "kind": "spot" if table.take("use_spot", boolean) else "on-demand",
        "clouds": [cloud] * bool(cloud.strip("*")),
    }
    table.finish(_IGNORED, _REFUSED)
    return needs


def _image(value: object) -> str:
    if not (isinstance(value, str) and value.startswith("docker:")):
        raise InputError("gpusched starts containers, not a cloud's own images; write docker:NAME")
    return value.removeprefix("docker:")


def _retries(resources: Table) -> float | None:
    recovery = resources.raw("job_recovery") or resources.raw("spot_recovery")
    if recovery is None:
        return None
    given = dict(recovery) if isinstance(recovery, Mapping) else {"strategy": recovery}
    restarts = given.pop("max_restarts_on_errors", None)
    if given:
        resources.note(
            "job_recovery",
            f"{' and '.join(given)} is ignored, since a preempted job always takes the best offer",
        )
    return restarts and number(restarts)

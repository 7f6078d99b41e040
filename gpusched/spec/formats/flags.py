"""A converted file together with the flags that were given beside it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.job import JobSpec

_PRICES = ("max_price", "max_price_per_gpu")
_ADDED_TO = {"inputs", "outputs", "secrets"}  # the user cannot see what the conversion put there


def jobs_in(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return list(fields["stages"].values()) if "stages" in fields else [fields]


def adapt(fields: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Changes `fields` where they would clash with a flag. Returns the flags that override them."""
    names_a_count = any(":" in str(each) for each in f.listed(flags.get("gpu", ())))
    given_env, may_rent = f.pairs(flags.get("env", {})), any(name in flags for name in _PRICES)
    cluster = f.respelled(flags.get("cluster", {}))
    for job in jobs_in(fields):
        job["secrets"] = [name for name in job.get("secrets", ()) if name not in given_env]
        for name in _ADDED_TO & flags.keys():
            job[name] = [*job.get(name, ()), *f.listed(flags[name])]
        if options := job.get("cluster", {}).get("options"):
            if flags.keys() & {"gpu", "gpu_count"} and any(o.startswith("--gres") for o in options):
                raise InputError("gpu: the script's --gres would override it; change that instead")
            options += f.listed(cluster.pop("options", []))
        if names_a_count or ("gpu" in flags and not job["gpu_count"]):
            del job["gpu_count"]
        if job["written_for"] == "slurm" and may_rent:
            job.setdefault("inputs", ["."])  # a cluster shares the folder, and a rental does not
    left = {name: value for name, value in flags.items() if name not in _ADDED_TO}
    return left | {"cluster": cluster or None}


def without_settled(notes: Iterable[str], flags: Mapping[str, Any]) -> list[str]:
    """Leaves out the notes about a field or a variable that a flag gives."""
    settled = {*flags, *f.pairs(flags.get("env", {}))}
    return [note for note in notes if note.partition(":")[0] not in settled]


def what_is_missing(specs: Iterable[JobSpec]) -> Iterator[str]:
    """What the other formats have no field for."""
    for spec in specs:
        if spec.price_limit is None:
            yield "max_price: is not given, so nothing is rented; pass --max-price to rent"
        elif not spec.gpu_count:
            yield "gpu_count: is 0, so only a machine without GPUs is rented; pass --gpu for one"
        if not spec.outputs:
            yield (
                "outputs: none are named, so the files that the job writes are lost with its"
                " working folder; pass --outputs FOLDER"
            )
        if spec.kind != "on-demand" and not spec.checkpoint:
            yield "checkpoint: is not given, so a preempted job starts again; pass --checkpoint"
        if spec.written_for == "slurm" and not spec.inputs:
            yield "inputs: none are sent; pass --inputs . unless the cluster shares this folder"

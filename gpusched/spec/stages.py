"""Pipelines: several jobs in one file, each under `[stages.NAME]`."""

import re
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from gpusched.errors import InputError
from gpusched.spec.fields import pairs, respelled
from gpusched.spec.job import JobSpec, PathRule
from gpusched.spec.parse import parse_job
from gpusched.spec.sweep_values import is_list_of_tables, sweep_lists
from gpusched.spec.units import shown

MAX_STAGES = 100
_FOR_THE_PIPELINE = ("name", "max_running", "group_max_cost")
_TABLES: dict[str, Callable[[Any], Mapping[str, Any]]] = {
    "placement": respelled,
    "cluster": respelled,
    "env": pairs,
    "sweep": sweep_lists,
}


def merged(given: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` replaces fields, and the keys of tables one by one."""
    given, over = respelled(given), respelled(over)
    fields = given | over
    for table, read in _TABLES.items():
        if table in given and table in over and not is_list_of_tables(over[table]):
            try:
                changes = read(over[table])
                if is_list_of_tables(given[table]):
                    fields[table] = [{**read(each), **changes} for each in given[table]]
                else:
                    fields[table] = {**read(given[table]), **changes}
            except InputError as error:
                raise InputError(f"{table}: {error}") from None
    return fields


def parse_stages(
    given: Mapping[str, Any], flags: Mapping[str, Any] = {}
) -> tuple[JobSpec, dict[str, JobSpec]]:
    """A job and no stages, or else what a pipeline has as a whole and its stages in running order.

    `flags` override the file, in every stage.
    """
    given, flags = respelled(given), respelled(flags)
    tables = flags.pop("stages", given.pop("stages", None))
    if tables is None:
        return parse_job(merged(given, flags)), {}
    if not isinstance(tables, Mapping) or not 0 < len(tables) <= MAX_STAGES:
        raise InputError(f"stages: give from 1 to {MAX_STAGES} tables, such as [stages.train]")
    whole = {name: (given | flags).get(name) for name in _FOR_THE_PIPELINE}
    for name in _FOR_THE_PIPELINE:
        given.pop(name, None), flags.pop(name, None)
    stages = {name: _parse_stage(name, given, table, flags) for name, table in tables.items()}
    whole["name"] = whole["name"] or ", ".join(stages)[:200]
    return parse_job({"command": ":", **whole}), _in_order(stages)


def _parse_stage(name: object, defaults: Any, table: object, flags: Any) -> JobSpec:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,59}", name, re.ASCII):
        raise InputError(f"stages: {shown(name)} is not a name; use letters, digits, _ and -")
    if not isinstance(table, Mapping):
        raise InputError(f"stages.{name}: expected a table of fields, not {shown(table)}")
    try:
        spec = parse_job({"name": name} | merged(merged(defaults, table), flags))
    except InputError as error:
        raise InputError(f"stages.{name}: {error}") from None
    if spec.group_max_cost is not None:
        raise InputError(f"stages.{name}: group_max_cost is for the whole file; put it at the top")
    return spec


def parents_of(spec: JobSpec) -> list[str]:
    """The ids, names or stages that the job comes after."""
    return list(dict.fromkeys([*spec.after, *(rule.job or "" for rule in spec.job_inputs)]))


def _in_order(stages: dict[str, JobSpec]) -> dict[str, JobSpec]:
    graph = {name: [p for p in parents_of(spec) if p in stages] for name, spec in stages.items()}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = ", which comes after ".join(reversed(error.args[1]))
        raise InputError(f"stages: there is a cycle: {cycle}") from None
    for name, spec in stages.items():
        for rule in spec.job_inputs:
            if rule.job in stages:
                require_output(rule, stages[rule.job], f"stages.{name}: ")
    return {name: stages[name] for name in order}


def require_output(rule: PathRule, parent: JobSpec, where: str = "") -> None:
    """Raises InputError unless the input lies in one of the parent's outputs, or holds one."""
    if rule.best and not parent.goal:
        raise InputError(f"{where}inputs: {rule.job} has no goal, so none of its runs is the best")
    declared = [each.src if each.is_export else each.dst or each.src for each in parent.outputs]

    def overlaps(path: str) -> bool:
        ours, theirs = f"{rule.src}/", f"{path}/"
        return "." in (rule.src, path) or ours.startswith(theirs) or theirs.startswith(ours)

    if not any(map(overlaps, declared)):
        has = f"its outputs are {', '.join(declared)}" if declared else "it declares no outputs"
        raise InputError(f"{where}inputs: {rule.job} has no output {shown(rule.src)}; {has}")

"""The inputs that are other jobs' outputs. They are read from where those jobs stored them."""

import posixpath
from collections.abc import Iterator, Sequence

from gpusched.artifacts import trees
from gpusched.artifacts.trees import Entry, is_within, joined
from gpusched.errors import InputError
from gpusched.lifecycle import standings
from gpusched.lifecycle.allocations.runs import outputs_of
from gpusched.lifecycle.context import StepContext
from gpusched.remote.outputs import excluding
from gpusched.spec import PathRule
from gpusched.store import curves, jobs
from gpusched.store.models import Job

MOST_KEPT_FILES = 1000
_MOST_LINKS_IN_A_ROW = 8


def entries(ctx: StepContext) -> list[Entry]:
    """Raises InputError if an output is not there, or ServiceError."""
    if not ctx.origin.reads_outputs:
        return []
    with ctx.runtime.db.read() as session:
        parents = jobs.parents(session, ctx.job.id)
    found: list[Entry] = []
    for rule in ctx.spec.job_inputs:
        named = [each for each in parents if _is_named(each, rule, ctx.job)]
        named = [_best(ctx, rule, named)] if rule.best else named
        taken = [entry for parent in named for entry in _taken(ctx, rule, parent)]
        if not taken:
            raise InputError(f"inputs: {rule.job} has no stored output {rule.src!r}")
        found += taken
    if clash := trees.below_non_folder(found):
        raise InputError(f"inputs: {clash!r} would land inside a file or link; change a dst")
    return found


def _best(ctx: StepContext, rule: PathRule, runs: Sequence[Job]) -> Job:
    with ctx.runtime.db.read() as session:
        values = curves.last_values(session, {run.group_id or run.id for run in runs})
    if (best := standings.best_first(runs, values)[0]) is None:
        raise InputError(f"inputs: no run of {rule.job} has reported its goal, so none is the best")
    return best


def _is_named(parent: Job, rule: PathRule, child: Job) -> bool:
    is_its_stage = parent.group_id == child.group_id and parent.origin.get("stage") == rule.job
    return is_its_stage or rule.job in (parent.id, parent.group_id)


def _taken(ctx: StepContext, rule: PathRule, parent: Job) -> Iterator[Entry]:
    """When the rule names several jobs, each gets a folder of its own."""
    if parent.pruned:
        raise InputError(f"inputs: the outputs of {parent.id} have been deleted")
    manifest = ctx.runtime.artifacts.read_manifest(parent.outputs) if parent.outputs else []
    folder = "" if rule.job == parent.id or rule.best else parent.origin.get("subfolder", "")
    if rule.job == parent.origin.get("stage"):
        folder = folder.partition("/")[2]
    landing, excludes = rule.dst or rule.src, excluding(".", rule.exclude)
    for below, entry in _under(manifest, rule.src, ".", 0):
        if below == "." and entry.kind == "file" and (folder or landing == "."):
            below = posixpath.basename(rule.src)
        if not excludes(below + "/" * (entry.kind == "folder")):
            yield entry._replace(path=joined(joined(landing, folder), below))


def _under(
    manifest: Sequence[Entry], top: str, below: str, depth: int
) -> Iterator[tuple[str, Entry]]:
    """A link that leads out of `top` is replaced by what it leads to."""
    for entry in (each for each in manifest if is_within(each.path, top)):
        name = joined(below, posixpath.relpath(entry.path, top))
        target = joined(posixpath.dirname(entry.path) or ".", entry.target)
        if entry.kind != "link" or (entry.path != top and is_within(target, top)):
            yield name, entry
        elif depth < _MOST_LINKS_IN_A_ROW and not is_within(entry.path, target):
            yield from _under(manifest, target, name, depth + 1)


def worth_keeping(ctx: StepContext) -> list[tuple[str, Entry]]:
    """The job's large outputs, by their paths in its work folder, if a later job may read them."""
    with ctx.runtime.db.read() as session:
        if not (ctx.job.outputs and jobs.with_awaited_outputs(session, [ctx.job.id])):
            return []
    found, rules = [], outputs_of(ctx.spec)
    for entry in filter(trees.is_large, ctx.runtime.artifacts.read_manifest(ctx.job.outputs)):
        sources = [rule for rule in rules if is_within(entry.path, rule.dst or rule.src)]
        if len(sources) == 1:  # otherwise it is not certain which file was stored
            (rule,) = sources
            found.append(
                (joined(rule.src, posixpath.relpath(entry.path, rule.dst or rule.src)), entry)
            )
    return sorted(found, key=lambda each: -each[1].size)[:MOST_KEPT_FILES]

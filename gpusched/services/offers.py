"""Dry runs: ranks the providers' current offers for a job. Needs no worker, and rents nothing."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gpusched import protocol, results
from gpusched.artifacts.input_files import stays_at_source
from gpusched.placement import gpus, sizing
from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.placement.plan import Capacity
from gpusched.placement.timing import limit_outlook
from gpusched.providers.base import OfferQuery, ProviderError, ScanResult
from gpusched.runtime import Runtime
from gpusched.scheduler import capacity, scan
from gpusched.scheduler.offer_cache import make_ranker
from gpusched.scheduler.offer_queries import want_of, with_packs
from gpusched.services.prices import keyless_notes, product_of, steps_since
from gpusched.services.provider_calls import in_parallel
from gpusched.services.submit import check, with_upload_size
from gpusched.services.views import usd
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec
from gpusched.spec.source import JobFile, first_to_rent, read_specs
from gpusched.spec.stages import parse_stages
from gpusched.spec.sweep import sweep_size
from gpusched.store import Session, markets, prices

if TYPE_CHECKING:
    from gpusched.placement.ranking import Ranker

OUTLOOK_S = 7 * 86400


def for_job(runtime: Runtime, file: JobFile, fields: Mapping[str, Any]) -> results.Offers:
    spec, stages, folder, notes = read_specs(file, fields if file else {"command": ":", **fields})
    found = _for_first_stage(runtime, spec, stages, folder, 0)
    found["notes"] += notes
    return found


def for_request(runtime: Runtime, request: protocol.FindOffers) -> results.Offers:
    spec, stages = parse_stages({"command": ":", **request.job})
    return _for_first_stage(runtime, spec, stages, None, request.input_bytes)


def _for_first_stage(
    runtime: Runtime,
    spec: JobSpec,
    stages: Mapping[str, JobSpec],
    folder: Path | None,
    more_bytes: int,
) -> results.Offers:
    name, spec = first_to_rent(spec, stages)
    check(runtime, spec)
    found = dry_run(runtime, spec, folder, more_bytes)
    if name:
        found["notes"].append(f"these are the offers for the stage {name}")
    return found


def dry_run(
    runtime: Runtime, spec: JobSpec, folder: Path | None, more_bytes: int = 0
) -> results.Offers:
    """With no `folder`, the sender has measured its own files as `more_bytes`."""
    settings, actor = runtime.settings, runtime.actor
    if spec.own_inputs:
        rules = [rule for rule in spec.own_inputs if folder or stays_at_source(rule)]
        sizes = runtime.artifacts.measure(folder, rules, settings.home)
        spec = with_upload_size(spec, replace(sizes, bytes=sizes.bytes + more_bytes))
    local = ["local"] if settings.local_gpus and settings.uses("local") else []
    pools = [name for name in (*local, *runtime.pools_in_use()) if actor.may_use("pools", name)]
    usable = [*pools, *runtime.markets_in_use()]
    names = [name for name in usable if name in (spec.providers or usable)]

    def ask(name: str) -> ScanResult:
        anything = OfferQuery(gpus=spec.gpu, gpu_count=spec.gpu_count)
        wants = [want_of(each, name) or anything for each in with_packs(spec)]
        try:
            found = runtime.provider(name).offers(wants)
        except ProviderError as error:
            return ScanResult([], [str(error)])
        return ScanResult(found.offers, [f"{name}: {note}" for note in found.notes])

    scans = in_parallel(names, ask)
    offers = [offer for each in scans for offer in each.offers]
    notes = [note for each in scans for note in each.notes]
    notes += keyless_notes(runtime, spec.providers or MARKETS)
    with runtime.db.read() as session:
        now = runtime.now()
        known = markets.observations(session)
        room = capacity.read(runtime, session, markets.states(session), [], now)
        outlook = _outlook(session, spec, now)
    ranker = make_ranker(runtime, offers, Memory(known, now))
    if measured := scan.round_trips(ranker.rtt_targets(spec), now):
        ranker = make_ranker(runtime, offers, Memory([*known, *measured], now))
    ranked, refused = ranker.explain(spec, room.busy_hosts)

    admitted: list[results.AdmittedOffer] = []
    rejected: list[results.RejectedOffer] = []
    for each in ranked:
        if obstacle := room.obstacle(each.offer, spec):
            rejected.append({**_offer_view(each.offer), "reason": obstacle})
        else:
            admitted.append(
                {
                    **_offer_view(each.offer),
                    "gpu_count": each.gpu_count,
                    "usd_per_hour": usd(each.usd_per_hour),
                    "estimate": cast(results.Estimate, each.record()),
                }
            )
    rejected += [{**_offer_view(offer), "reason": reason} for offer, reason in refused]
    plan = _sweep_plan(ranker, spec, room, now) if spec.sweep else None
    if not admitted and not plan:
        notes.insert(0, ranker.why_none(spec))
    return {
        "admitted": admitted,
        "rejected": rejected,
        "notes": notes,
        "outlook": outlook,
        "plan": plan,
    }


def _sweep_plan(
    ranker: "Ranker", spec: JobSpec, room: Capacity, now: float
) -> results.SweepPlan | None:
    """What a match would rent for the whole sweep, if nothing else were waiting."""
    count = sweep_size(spec)
    at_once = min(count, spec.max_running or count)
    rankings = (ranker.rank(spec.packed(jobs)) for jobs in (1, *ranker.pack_sizes(spec, at_once)))
    firsts = (
        next((c for c in each if not room.obstacle(c.offer, spec)), None) for each in rankings
    )
    if not (options := list(filter(None, firsts))) or not options[0].offer.rental:
        return None
    cheaper = [
        c
        for c in options[1:]
        if c.usd_per_hour / c.jobs < options[0].usd_per_hour / options[0].jobs
    ]
    best = min([options[0], *cheaper], key=lambda each: each.merit)
    sizes = [
        sizing.machines_for(spec, math.ceil(count / best.jobs), best.launch_s, best.compute_s, now),
        sizing.Size(max(at_once // best.jobs, 1), "max_running allows no more"),
        sizing.Size(room.max_rentals, "GPUSCHED_MAX_CONCURRENT_JOBS allows no more"),
    ]
    machines, why = min(
        sizes[: None if spec.max_running else 1] + sizes[2:], key=lambda each: each.machines
    )
    return {
        **_offer_view(best.offer),
        "usd_per_hour": usd(best.usd_per_hour),
        "jobs": count,
        "machines": machines,
        "jobs_per_machine": best.jobs,
        "why": why,
    }


def _offer_view(offer: Offer) -> results.ListedOffer:
    return {
        "provider": offer.provider,
        "offer_id": offer.id,
        "gpu": offer.gpu,
        "gpu_count": offer.gpu_count,
        "kind": offer.kind,
        "country": offer.country,
    }


def _outlook(session: Session, spec: JobSpec, now: float) -> list[results.Outlook]:
    """How often each market's lowest rent was recently within the limit, and the likely wait."""
    found: list[results.Outlook] = []
    for series in prices.series(session) if spec.price_limit is not None else ():
        fits = (
            series.gpu_count == spec.gpu_count
            and spec.kind in ("any", series.kind)
            and series.provider in (spec.providers or MARKETS)
            and any(gpus.matches(gpu, series.gpu) for gpu in spec.gpu or [series.gpu])
        )
        steps = steps_since(session, series, now - OUTLOOK_S) if fits else []
        if steps and (seen := limit_outlook(steps, float(spec.price_limit or 0), series.seen_at)):
            found.append(
                {
                    **product_of(series),
                    "kind": series.kind,
                    "share_met": seen.share_met,
                    "typical_wait_s": seen.typical_wait_s,
                    "span_s": seen.span_s,
                }
            )
    return sorted(found, key=lambda row: -row["share_met"])

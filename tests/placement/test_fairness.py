from collections import defaultdict
from decimal import Decimal

from gpusched.placement.matching import match
from gpusched.placement.memory import Memory
from gpusched.placement.plan import Capacity, Line, Owner
from gpusched.placement.ranking import Ranker
from gpusched.placement.reuse import WarmMachine
from gpusched.spec import parse_job
from tests.placement.test_matching import Job, offer

SPEC = parse_job({"command": "x", "max_price": 1})


def plan(waiting, owners, cap, warm=()):
    """Each owner's jobs are older than the next one's. They fit their own warm machines."""
    ranking = Ranker([offer("type", claims=())], Memory([], 0), ["vast"], 0.1).rank(SPEC)
    lines = [
        Line(
            key=name,
            owner=name,
            spec=SPEC,
            jobs=(Job(1000 * place + n) for place in [place] for n in range(count)),
            length=count,
            candidates=ranking,
            why_none=str,
            on_warm=lambda machine, _, name=name: ranking[0] if machine.owner == name else None,
        )
        for place, (name, count) in enumerate(waiting.items())
    ]
    rentals = sum(each.machines for each in owners.values())
    owners = defaultdict(Owner, owners)
    return match(lines, Capacity(max_rentals=cap, rentals=rentals, owners=owners, warm=list(warm)))


def served(result):
    return [each.job.seq for each in result.assignments]


def machine(owner, **state):
    return WarmMachine(
        id=owner, owner=owner, offer=offer("up", gpu_count=2), reuse_key="", setup_key=None, **state
    )


def test_free_places_go_round_the_owners_beginning_with_the_one_who_has_fewest():
    assert served(plan({"ada": 99, "bob": 99}, {"ada": Owner(machines=2)}, 7)) == [
        1000,
        1001,
        0,
        1002,
        1,
    ]


def test_the_last_place_goes_to_whoever_has_waited_longest():
    owners = {"ada": Owner(served_at=9), "bob": Owner(served_at=5)}
    assert served(plan({"ada": 99, "bob": 1}, owners, 1)) == [1000]


def test_an_idle_machine_is_ended_for_an_owner_who_has_none():
    result = plan(
        {"ada": 99, "bob": 1}, {"ada": Owner(machines=1)}, 1, [machine("ada", is_idle=True)]
    )
    assert (served(result), [each.id for each in result.evicted]) == ([], ["ada"])


def test_the_odd_machine_stays_while_its_owner_has_work_for_it():
    def scene():
        return (
            {"ada": Owner(machines=2), "bob": Owner(machines=1)},
            3,
            [machine("ada", is_idle=True)],
        )

    busy, done = plan({"ada": 99, "bob": 99}, *scene()), plan({"bob": 99}, *scene())

    assert (served(busy), busy.evicted) == ([0], [])
    assert [each.id for each in done.evicted] == ["ada"]


def test_a_packed_machine_takes_no_more_jobs_while_another_owner_has_none():
    def result(**others):
        return plan({"ada": 1, **others}, {"ada": Owner(machines=1)}, 1, [machine("ada")])

    assert served(result()) == [0]
    assert (served(result(bob=1)), result(bob=1).evicted) == ([], [])


def test_one_match_passes_neither_an_owners_cap_nor_their_budget():
    budget = {"owner's daily budget": Decimal("0.6")}
    owners = {"ada": Owner(machines=1, max_machines=3), "bob": Owner(budgets_left=budget)}

    result = plan({"ada": 99, "bob": 99}, owners, 99)

    assert sorted(served(result)) == [0, 1, 1000, 1001]
    assert "3 of 3" in result.reasons["ada"] and "daily budget" in result.reasons["bob"]

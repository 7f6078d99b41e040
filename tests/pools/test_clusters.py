"""What holds for Slurm and Grid Engine alike."""

import json
import shlex

import pytest

from gpusched.plugin.testing import finish, purchase_of
from gpusched.providers import cluster as cluster_module
from gpusched.providers.base import Declined, InvalidRequest, OfferUnavailable, ProviderError
from gpusched.providers.registry import open_pool
from tests.pools.support import AWKWARD, login, pool, reaches
from tests.support.servers import free_port

# How each cluster is made to keep a job waiting, and what its commands say on a bad day.
DIALECTS = {
    "slurm": {
        "submit": "sbatch",
        "status": "squeue",
        "hold": "--hold",
        "held": "JobHeld",
        "no answer": "sbatch: error: Batch job submission failed: Socket timed out on send/recv",
        "quota": "sbatch: error: QOSMaxSubmitJobPerUserLimit",
    },
    "sge": {
        "submit": "qsub",
        "status": "qstat",
        "hold": "-h",
        "held": "on hold",
        "no answer": "Unable to run job: failed receiving gdi request response for mid=1",
        "quota": "Unable to run job: job rejected: Only 5 jobs are allowed per user",
    },
}


@pytest.fixture(params=DIALECTS)
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def dialect(cluster):
    return DIALECTS[cluster.type]


@pytest.fixture
def holding(bench, cluster, dialect):
    return bench.on(cluster, options=dialect["hold"])


def create(provider):
    purchase = purchase_of(provider.offers([]).offers[0])
    with pytest.raises(ProviderError) as raised:
        provider.create(purchase)
    return purchase.label, raised.value


def test_slots_bound_the_submissions_and_fit_any_gpu_count():
    offers = open_pool("lab", pool(type="slurm", slots=3, gpu_type="a100")).offers([]).offers
    assert len({offer.claims for offer in offers}) == 3
    assert {(offer.gpu, offer.gpu_count) for offer in offers} == {("a100", None)}


def test_waiting_jobs_are_staged_and_listed_in_one_call(bench, cluster, dialect, holding):
    first, second = bench.buy(holding), bench.buy(holding)
    assert bench.start(first, "true").poll(0).phase == "waiting"
    earlier = len(cluster.calls())
    listed = {m.id: (m.state, m.billing, m.access) for m in holding.machines()}
    assert cluster.calls()[earlier:] == [dialect["status"]]
    assert listed == {h.id: ("queued", "none", h.described.access) for h in (first, second)}


def test_text_stays_text_and_the_workers_secrets_stay_home(bench, cluster, monkeypatch):
    for name in ("VAST_API_KEY", "SGE_TOKEN", "LMOD_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    folder = bench.folder / AWKWARD
    held = bench.buy(bench.on(cluster, folder=str(folder), account="`id`", clean_up=True))
    look = finish(bench.start(held, "touch result; env"))
    assert b"_ACCOUNT=`id`\n" in look.log
    assert b"hunter2" not in look.log
    held.end()
    assert [path.name for path in folder.iterdir()] == [held.purchase.label]
    assert not [*bench.folder.rglob("pwned"), *folder.rglob("result")]


@pytest.mark.parametrize("gpu", ["A100", ["h100", "NVIDIA A100"]], ids=str)
def test_a_gpu_is_asked_for_in_the_clusters_own_spelling(bench, cluster, gpu):
    assert bench.run(bench.on(cluster), "true", gpu=gpu).exit_code == 0


def test_a_jobs_options_hold_it_and_status_says_why(cluster, dialect, make_stack, tmp_path):
    pools = {"lab": {"type": cluster.type, "folder": str(tmp_path / "root")}}
    stack = make_stack()
    stack.start(env=cluster.env() | {"GPUSCHED_POOLS": json.dumps(pools)})

    job_id = stack.add(cluster={"options": [dialect["hold"]]})

    stack.until(job_id, lambda job: dialect["held"] in job["reason"])
    assert dialect["held"] in stack.client.status()["jobs"][0]["reason"]
    stack.client.cancel(job_id)
    assert stack.ended(job_id)["status"] == "cancelled"


def test_a_reused_number_is_not_our_job(bench, holding):
    other = bench.buy(holding)
    stale = other.id.replace(other.purchase.label, "gs-long-gone")
    assert holding.machine(stale).state == "gone"
    assert holding.terminate(stale)
    assert other.now().state == "queued"


@pytest.mark.parametrize("loss", ["error", "timeout"])
def test_a_submission_without_an_answer_is_found_by_label(
    bench, cluster, dialect, holding, monkeypatch, loss
):
    then = f"echo {shlex.quote(dialect['no answer'])} >&2; exit 1"
    real = f'{cluster.bin}/{dialect["submit"]} "$@" >/dev/null'
    bench.stand_in(dialect["submit"], f"{real}; {then if loss == 'error' else 'sleep 100'}")
    with monkeypatch.context() as patch:
        patch.setattr(cluster_module, "CALL_TIMEOUT_S", 1.5 if loss == "timeout" else 30)
        label, error = create(holding)
    assert not isinstance(error, Declined)
    (found,) = holding.machines()
    assert (found.label, found.access.scheduled) == (label, True)
    assert holding.terminate(found.id)


def test_a_limit_on_submitted_jobs_is_not_final(bench, dialect, holding):
    bench.stand_in(dialect["submit"], f"echo {shlex.quote(dialect['quota'])} >&2; exit 1")
    assert isinstance(create(holding)[1], OfferUnavailable)


@pytest.mark.parametrize("answer", ["echo 'no controller' >&2; exit 1", "echo '<try later/>'"])
def test_a_failed_listing_is_not_an_empty_one(bench, dialect, holding, answer):
    bench.stand_in(dialect["status"], answer)
    for call in (holding.machine, holding.terminate, lambda _: holding.machines()):
        with pytest.raises(ProviderError):
            call("1:gs-a")


def test_a_job_that_the_cluster_does_not_cancel_is_not_proven_gone(bench, holding, monkeypatch):
    held = bench.buy(holding)
    with monkeypatch.context() as patch:
        patch.setattr(cluster_module, "CANCEL_PAUSES_S", (0, 0))
        for name in ("scancel", "qdel"):
            bench.stand_in(name, "true")
        assert not holding.terminate(held.id)
    for name in ("scancel", "qdel"):
        (bench.folder / "front" / name).unlink()
    assert reaches(held, "queued")


def test_a_login_node_that_is_down_confirms_nothing(servers):
    keys = {**login(servers, jump=False), "port": free_port()}
    provider = open_pool("lab", pool(type="slurm", host="127.0.0.1", **keys))
    assert isinstance(create(provider)[1], OfferUnavailable)
    with pytest.raises(ProviderError, match="Connection refused") as raised:
        provider.terminate("1:gs-a")
    assert not isinstance(raised.value, Declined)


def test_commands_that_only_the_profile_knows_are_found(cluster, dialect, bench):
    profile = bench.folder / ".bash_profile"
    profile.write_text(f"echo Welcome; PATH={cluster.bin}:$PATH")
    # The system's own clients must not be found first.
    (tools := bench.folder / "tools").mkdir()
    for name in ("sh", "bash", "env", "id"):
        (tools / name).symlink_to(f"/usr/bin/{name}")
    provider = bench.on(cluster)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(bench.folder))
        patch.setenv("PATH", str(tools))
        earlier = len(cluster.calls())
        assert provider.machines() == []
    assert cluster.calls()[earlier:] == [dialect["status"]]


def test_only_our_own_jobs_are_cancelled(holding):
    with pytest.raises(InvalidRequest, match="not a job that gpusched submitted"):
        holding.terminate("1:*")

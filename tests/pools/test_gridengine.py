import pytest

from gpusched.plugin.testing import finish
from gpusched.providers import cluster
from gpusched.providers.base import InvalidRequest
from tests.pools.support import reaches
from tests.support.waiting import until

DEVICES = "echo ${CUDA_VISIBLE_DEVICES-unset}"


def test_every_request_reaches_grid_engine(bench, sge):
    held = bench.buy(
        bench.on(sge, queue="other.q", gpu_type="a100", options="-h", exclude_nodes=["a", "b"]),
        gpu_count=2,
        cpus=4,
        memory_gb=2,
        end_within_s=12 * 86400,
        cluster={"queue": "all.q", "include_nodes": ["localhost", "c"]},
    )
    shown = " ".join(sge.run("qstat", "-j", held.purchase.label).split())
    for part in (
        *("gpu=2", "gputype=a100", "mem_free=512M", "h_rt=1036920", "smp range: 4"),
        *("hostname=(localhost|c)&!(a|b)", "hard_queue_list: all.q", "restart: n"),
    ):
        assert part in shown


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"gpu_count": 3}, "no suitable queues"),
        ({"gpu": "v100"}, "no suitable queues"),
        ({"cluster": {"exclude_nodes": ["localhost"]}}, "no suitable queues"),
        ({"cluster": {"gpu_resource": "cuda"}}, 'unknown resource "cuda"'),
        ({"cluster": {"queue": "nowhere"}}, "unknown queue"),
    ],
)
def test_a_refusal_carries_grid_engines_words(bench, sge, job, words):
    with pytest.raises(InvalidRequest, match=words):
        bench.buy(bench.on(sge), **job)


def test_a_gpu_job_gets_no_limit_on_its_address_space(bench, sge):
    limits = [
        bench.run(bench.on(sge, **keys), "ulimit -v", gpu_count=count, memory_gb=0.25).log
        for count, keys in ((1, {}), (0, {}), (1, {"memory_resource": "h_vmem"}))
    ]
    assert limits == [b"unlimited\n", b"262144\n", b"262144\n"]


def test_the_margin_never_takes_a_job_past_its_queues_limit(bench, sge):
    sge.run("qconf", "-mattr", "queue", "h_rt", "1:00:00", "all.q")
    try:
        assert bench.run(bench.on(sge), "true", end_within_s=3600).exit_code == 0
    finally:
        sge.run("qconf", "-mattr", "queue", "h_rt", "INFINITY", "all.q")


def test_a_waiting_job_has_the_schedulers_reason(bench, sge):
    provider = bench.on(sge)
    reaches(bench.buy(provider, gpu_count=2), "running")
    assert "offers only hc:gpu=0" in bench.buy(provider).now().detail


def test_exit_99_and_100_are_not_orders_to_the_scheduler(bench, sge):
    provider = bench.on(sge)
    held = {code: bench.buy(provider, gpu_count=0) for code in (99, 100)}
    hosts = {code: bench.start(held[code], f"{DEVICES}; exit {code}") for code in held}
    for code, host in hosts.items():
        assert reaches(held[code], "gone").stop_cause != "job_fault"
        look = host.poll(0)
        assert (look.exit_code, look.log) == (code, b"unset\n")


def test_jobs_on_one_node_get_different_gpus_idle_ones_first(bench, sge):
    provider = bench.on(sge)
    (sge.folder / "busy").write_text(f"GPU-{sge.folder.name}-0\n")
    host, _ = bench.sleep(bench.buy(provider), f"{DEVICES}; SLEEP")
    second = bench.run(provider, DEVICES)
    (sge.folder / "busy").unlink()
    assert (host.poll(0).log, second.log) == (b"1\n", b"0\n")
    bench.end_all()
    assert bench.run(provider, DEVICES, gpu_count=2).log == b"0,1\n"


def test_the_sites_choice_of_gpus_is_respected(bench, sge):
    sites = {"CUDA_VISIBLE_DEVICES=5": b"5\n", "SGE_HGR_gpu=gpu2 gpu3": b"2,3\n"}
    hosts = [bench.start(bench.buy(bench.on(sge, options=["-v", s])), DEVICES) for s in sites]
    assert [finish(host).log for host in hosts] == list(sites.values())


def test_a_job_in_the_error_state_is_at_fault_and_says_why(bench, sge):
    held = bench.buy(bench.on(sge, options="-h"))
    (bench.root / held.purchase.label / "batch.log").symlink_to("missing/folder")
    sge.run("qalter", "-h", "U", held.purchase.label)
    machine = reaches(held, "failed")
    assert machine.stop_cause == "job_fault"
    assert machine.detail.startswith("Eqw: error: can't open output file")
    assert held.provider.terminate(held.id)


def test_a_job_past_its_time_limit_is_at_fault(bench, sge, monkeypatch):
    monkeypatch.setattr(cluster, "TIME_MARGIN_S", 0)
    held = bench.buy(bench.on(sge), end_within_s=1, gpu_count=0)
    until(lambda: held.now().stop_cause == "job_fault", what=held.now)
    assert held.now().state == "gone"
    assert "h_rt" in held.now().detail

import shutil
import socket
import sys

import pytest

from gpusched.placement.offer import Offer
from gpusched.remote.probes import ProbeFailed, measure_rtt_ms, probe_machine, probe_network
from gpusched.spec import parse_job
from tests.remote.conftest import program
from tests.support.servers import free_port

HEALTHY = {
    "nvidia-smi": "echo '0, NVIDIA GeForce RTX 4090, 24564, 1, 0, 570.86, 8.9'",
    "python3": "echo cuda ok 1 12.8",
    "df": "echo; echo overlay 104857600 1 104857599 1% /",
}


def smi(*cards):
    return {"nvidia-smi": "\n".join(f"echo '{card}'" for card in cards)}


@pytest.fixture
def probe(orders, tools):
    def run(programs=(), job=(), offer=(), timeout_s=20, **access):
        for name, script in {**HEALTHY, **dict(programs)}.items():
            program(tools, name, script)
        ordered = Offer(
            **{"provider": "p", "id": "1", "gpu": "RTX 4090", "gpu_count": 1, **dict(offer)}
        )
        spec = parse_job({"command": "true", **dict(job)})
        return probe_machine(orders(**access).host, spec, ordered, timeout_s)

    return run


def test_network_probe_measures_and_cleans_up(order):
    receipt = probe_network(order.host, 2, 30)
    assert receipt.bytes == 2_000_000
    assert min(receipt.upload_mbps, receipt.download_mbps) > 0
    assert list(order.folder.iterdir()) == []


def test_network_probe_tells_the_directions_apart(orders, tools):
    program(tools, "cat", "sleep 1; exec /bin/cat")
    receipt = probe_network(orders().host, 1, 30)
    assert receipt.upload_mbps < 8.5 < receipt.download_mbps


@pytest.mark.parametrize(
    ("cat", "words"),
    [("tr a b", "changed"), ("head -c 5", "changed"), ("sleep 60", "did not finish")],
)
def test_network_probe_fails(orders, tools, cat, words):
    order = orders()
    program(tools, "cat", cat)
    with pytest.raises(ProbeFailed, match=words):
        probe_network(order.host, 0.1, 1 if "sleep" in cat else 30)
    assert list(order.folder.iterdir()) == []


def test_healthy_machine(probe):
    report = probe(job={"min_vram_gb": 24, "placement": {"min_cuda": 12.4}})
    assert (report.broken, report.unfit, report.facts["cuda"]) == (None, None, 12.8)
    assert report.facts["gpus"][0]["compute_capability"] == 8.9


@pytest.mark.parametrize(
    ("programs", "offer", "words"),
    [
        ({"python3": "echo cuda failed cuInit: CUDA_ERROR_UNKNOWN"}, {}, "CUDA_ERROR_UNKNOWN"),
        ({"python3": "kill -SEGV $$"}, {}, "CUDA does not start"),
        ({"python3": "echo cuda ok 0 12.8"}, {}, "CUDA sees 0"),
        ({"nvidia-smi": "echo Failed to initialize NVML; exit 18"}, {}, "NVML"),
        ({"nvidia-smi": "yes | head -c 200000"}, {}, "more output"),
        ({}, {"gpu_count": 2}, "2 were ordered"),
        ({}, {"gpu": "H100"}, "H100 was ordered"),
        (
            smi("0, NVIDIA A100-SXM4-40GB, 40960, 0, 0, 570, 8.0"),
            {"gpu": "A100", "vram_gb": 80},
            "80 were ordered",
        ),
        (smi("0, NVIDIA GeForce RTX 4090, 24564, 9000, 0, 570, 8.9"), {}, "in use"),
        (smi("0, NVIDIA GeForce RTX 4090, 24564, 500, 99, 570, 8.9"), {}, "in use"),
        ({"df": "echo overlay 104857600 104857600 0 100% /"}, {}, "disk is full"),
    ],
)
def test_broken_machine(probe, programs, offer, words):
    assert words in probe(programs, offer=offer).broken


def test_hanging_driver_is_broken(probe):
    assert "did not finish" in probe({"nvidia-smi": "sleep 60"}, timeout_s=1).broken


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"min_vram_gb": 40}, "needs 40"),
        ({"disk_gb": 500}, "disk is free"),
        ({"cpus": 4000}, "cores"),
        ({"memory_gb": 90000}, "memory"),
        ({"placement": {"min_cuda": 13}}, "CUDA 12.8"),
        ({"placement": {"min_compute_capability": 9}}, "capability 8.9"),
    ],
)
def test_machine_under_the_jobs_floor_is_not_broken(probe, job, words):
    report = probe(job=job)
    assert report.broken is None
    assert words in report.unfit


@pytest.mark.parametrize(
    ("programs", "job", "words"),
    [
        ({"python3": "echo cuda ok 1 12.4"}, {}, "CUDA is 12.4, and image pytorch/pytorch"),
        (smi("0, Tesla P40, 24576, 0, 0, 570, 6.1"), {}, "capability is 6.1"),
        (smi("0, Tesla P40, 24576, 0, 0, 470"), {}, "capability is 6.1"),
        (smi("0, RTX 5090, 32607, 0, 0, 570, 12.0"), {"image": "a/torch:cu124"}, "built before"),
    ],
)
def test_the_images_needs_count_only_where_the_job_runs_in_it(probe, programs, job, words):
    assert words in probe(programs, job, {"gpu": None, "pulls_image": True}).unfit
    assert probe(programs, job, {"gpu": None}).unfit is None
    own_floors = job | {"placement": {"min_cuda": 0, "min_compute_capability": 0}}
    assert probe(programs, own_floors, {"gpu": None, "pulls_image": True}).unfit is None


@pytest.mark.parametrize(("name", "words"), [("cpus", "cores"), ("memory_gb", "memory")])
def test_what_a_market_advertises_is_checked_and_a_pools_word_is_taken(probe, name, words):
    assert words in probe(job={name: 4000}, offer={name: 4000}).unfit
    assert probe(job={name: 4000}, offer={name: 4000, "rental": False}).unfit is None


@pytest.mark.parametrize(("wanted", "is_unfit"), [("H100", False), ("H100 SXM", True)])
def test_another_form_matters_only_to_a_job_that_names_one(probe, wanted, is_unfit):
    card = smi("0, NVIDIA H100 PCIe, 81559, 0, 0, 570, 9.0")
    report = probe(card, job={"gpu": wanted}, offer={"gpu": "H100 SXM"})
    assert (report.broken, bool(report.unfit)) == (None, is_unfit)


@pytest.mark.parametrize("job", [{"gpu_count": 0}, {"placement": {"probe_gpu": False}}])
def test_gpu_is_not_probed_unless_wanted(probe, job):
    assert probe({"nvidia-smi": "exit 1"}, job=job).broken is None


def test_old_driver_and_unreported_figures(probe):
    old = 'case $1 in *compute_cap*) exit 2;; esac; echo "0, Tesla T4, 15360, [N/A], [N/A], 470"'
    assert probe({"nvidia-smi": old}, offer={"gpu": "T4"}).broken is None


def test_pool_slot_is_judged_by_its_own_card_and_may_be_shared(probe):
    cards = smi(
        "0, Tesla T4, 15360, 0, 0, 570, 7.5", "1, NVIDIA RTX 4090, 24564, 9000, 99, 570, 8.9"
    )
    report = probe(cards, offer={"rental": False}, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert (report.broken, len(report.facts["gpus"])) == (None, 1)


def test_image_without_a_usable_python_goes_by_nvidia_smi(probe):
    report = probe({"python3": "echo No module named ctypes; exit 1"})
    assert report.broken is None
    assert "nvidia-smi alone" in report.facts["note"]


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_real_cuda_check_reports_a_missing_driver(probe):
    assert "libcuda" in probe({"python3": f'exec {sys.executable} "$@"'}).broken


def test_round_trips_leave_out_silent_addresses():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        measured = measure_rtt_ms([address, f"127.0.0.1:{free_port()}", "127.0.0.1:port"])
    assert list(measured) == [address]

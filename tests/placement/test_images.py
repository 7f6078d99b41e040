from dataclasses import astuple

import pytest

from gpusched.placement import catalogue, gpus, images
from gpusched.spec.job import DEFAULT_IMAGE
from tests.placement.build import job, offer, ranked, ranker, slot

DIGEST = "@sha256:" + "c12" * 21 + "a"
UNKNOWN = (None, None, None, None)


@pytest.mark.parametrize(
    ("image", "cuda_least_arch_greatest"),
    [
        (DEFAULT_IMAGE, (12.8, 7.5, "amd64", None)),
        (f"docker.io/{DEFAULT_IMAGE}{DIGEST}", (12.8, 7.5, "amd64", None)),
        (f"mirror.example:5000/hub/{DEFAULT_IMAGE}", (12.8, 7.5, "amd64", None)),
        ("pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel", (12.8, 7.0, "amd64", None)),
        ("pytorch/pytorch:2.11.0-cuda12.8-cudnn9-devel", (12.8, 7.5, "amd64", None)),
        ("pytorch/pytorch:2.9.0-cuda13.0-cudnn9-runtime", (13.0, 7.5, "amd64", None)),
        ("pytorch/pytorch:2.7.1-cuda12.6-cudnn9-runtime", (12.6, 5.0, "amd64", 9.0)),
        ("pytorch/pytorch:1.13.1-cuda11.6-cudnn8-runtime", (11.6, None, "amd64", 8.9)),
        ("pytorch/pytorch", (None, None, "amd64", None)),
        (f"pytorch/pytorch{DIGEST}", (None, None, "amd64", None)),
        ("runpod/pytorch:2.4.0-py3.11-cuda12.4.1-devel-ubuntu22.04", (12.4, 5.0, "amd64", 9.0)),
        ("runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", (12.8, 7.0, "amd64", None)),
        ("runpod/pytorch:1.0.3-cu1290-torch2100-ubuntu2404", (12.9, 7.0, "amd64", None)),
        ("vastai/pytorch:cuda-12.8.1-auto", (12.8, 7.5, None, None)),
        ("vastai/base-image:cuda-12.4.1-cudnn-devel-ubuntu22.04", (12.4, 5.0, None, None)),
        ("nvidia/cuda:11.8.0-cudnn8-runtime-ubuntu22.04", (11.8, None, None, None)),
        ("nvcr.io/nvidia/cuda:13.0.1-base-ubuntu24.04", (13.0, 7.5, None, None)),
        ("nvcr.io/nvidia/pytorch:24.10-py3", (12.6, 6.0, None, None)),
        ("nvcr.io/nvidia/pytorch:25.01-py3", (12.8, 7.5, None, None)),
        ("nvcr.io/nvidia/pytorch:19.05-py3", UNKNOWN),
        ("vllm/vllm-openai:v0.11.0-aarch64-cu130", (13.0, 7.5, "arm64", None)),
        ("quay.io/jupyter/pytorch-notebook:cuda12-latest", (12.0, 5.0, None, None)),
        ("ghcr.io/me/trainer-cu121:7", (12.1, 5.0, None, None)),
        ("me/barracuda12.8:cudnn9-accu128", UNKNOWN),
        ("cuda12.example:5000/me/mine:12.8", UNKNOWN),
        ("python:3.12", UNKNOWN),
        ("host", UNKNOWN),
    ],
)
def test_needs_are_read_from_the_name(image, cuda_least_arch_greatest):
    assert astuple(images.needs(job(image=image))) == cuda_least_arch_greatest


def test_the_jobs_own_floors_win():
    needs = images.needs(job(min_cuda=12.2, min_compute_capability=8))
    assert (needs.min_cuda, needs.min_compute_capability) == (12.2, 8)


def test_every_nvidia_card_has_a_capability():
    for model in catalogue.MODELS:
        assert (model.capability is not None) == gpus.is_nvidia(model.name), model.name


def test_the_default_image_takes_only_machines_that_can_run_it():
    offers = [
        offer("p40", "0.05", gpu="Tesla P40", compute_capability=6.1),
        offer("unadvertised", "0.06", provider="clore", gpu="Tesla V100-SXM2-32GB"),
        offer("grace", "0.07", provider="shadeform", gpu="GH200"),
        offer("arm", "0.08", cpu_arch="arm64"),
        offer("old driver", "0.09", cuda=12.4),
        offer("t4", gpu="Tesla T4", cuda=12.8),
    ]
    admitted, refused = ranker(offers).explain(job(min_vram_gb=16))
    assert [candidate.offer.id for candidate in admitted] == ["t4"]
    reasons = {each.offer.id: each.reason for each in refused}
    assert all(DEFAULT_IMAGE in reason for reason in reasons.values())
    assert "placement.min_compute_capability" in reasons["p40"]
    assert "capability is 7," in reasons["unadvertised"]
    assert "CPU is arm64" in reasons["grace"]
    assert "placement.min_cuda" in reasons["old driver"]
    freed = ranked(offers, job(min_cuda=0, min_compute_capability=0))
    assert set(freed) == {"p40", "unadvertised", "old driver", "t4"}


def test_an_image_older_than_the_card_is_refused():
    offers = [offer("blackwell", gpu="RTX 5090"), offer("hopper", gpu="H100")]
    old = "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"
    assert ranked(offers, job(image=old)) == ["hopper"]
    assert len(ranked(offers, job(image=old, min_compute_capability=0))) == 2


def test_the_jobs_own_floor_uses_the_catalogue_too():
    offers = [offer("t4", gpu="T4"), offer("a100", gpu="A100")]
    assert ranked(offers, job(min_compute_capability=8)) == ["a100"]


@pytest.mark.parametrize(
    ("fields", "in_docker"),
    [
        ({}, True),
        ({"providers": "gcp,vast"}, True),
        ({"providers": "gcp", "image": DEFAULT_IMAGE}, True),
        ({"providers": "gcp"}, False),
        ({"providers": "gcp,shadeform,lab"}, False),
        ({"image": "host"}, False),
    ],
)
def test_a_virtual_machine_is_judged_by_the_image_only_where_docker_runs_it(fields, in_docker):
    assert images.uses_docker(job(**fields), "gcp") == in_docker
    old = offer("old", provider="gcp", gpu="P100")
    no_docker = offer("no docker", provider="gcp", runs_images=False)
    assert len(ranked([old, no_docker], job(**fields))) == (0 if in_docker else 2)


def test_the_pull_on_a_virtual_machine_is_in_the_estimate():
    def launch_s(**fields):
        [candidate] = ranker([offer("vm", provider="gcp")]).rank(job(image_size_gb=10, **fields))
        return candidate.launch_s

    ten_gb_at_half_of_100_mbps = 1600
    assert launch_s() - launch_s(image="host") == pytest.approx(ten_gb_at_half_of_100_mbps)


def test_pools_and_jobs_without_gpus_are_not_judged_by_the_images_cuda():
    assert ranked([slot("p40", gpu="P40", cuda=11.4)], job(image_login="HUB")) == ["p40"]
    assert ranked([offer("cpu", gpu=None, gpu_count=0, cuda=11.4)], job(gpu_count=0)) == ["cpu"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"image": "host"}, 'clore runs containers, and image = "host" needs a virtual machine'),
        ({"image": "me/private", "image_login": "HUB"}, "clore takes no image_login"),
    ],
)
def test_a_market_that_cannot_honour_the_image_is_refused(fields, reason):
    offers = [offer("vm", provider="gcp", takes_image_login=True), offer("c", provider="clore")]
    [admitted], [refused] = ranker(offers).explain(job(**fields))
    assert admitted.offer.id == "vm"
    assert reason in refused.reason

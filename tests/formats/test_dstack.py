from decimal import Decimal

import pytest

from gpusched.spec import commands
from tests.formats.support import copies


def task(more=""):
    return f"type: task\ncommands: [train]\n{more}\n"


def gpu(value):
    return f"resources:\n  gpu: {value}"


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (gpu("MI300X"), {"gpu": ("MI300X",), "gpu_count": 1}),
        (gpu("80GB:8"), {"gpu": (), "gpu_count": 8, "min_vram_gb": 80}),
        (gpu("nvidia:B200:8"), {"gpu": ("B200",), "gpu_count": 8}),
        (gpu("2:A10G,A100:24GB.."), {"gpu": ("A10G", "A100"), "gpu_count": 2, "min_vram_gb": 24}),
        (gpu("16GB..24GB"), {"gpu_count": 1, "min_vram_gb": 16}),
        (gpu("1..8"), {"gpu_count": 1, "min_vram_gb": None}),
        (gpu("0"), {"gpu_count": 0}),
        (
            gpu("{name: [L4, T4], count: {min: 2}, memory: 16GB.., vendor: NVIDIA}"),
            {"gpu": ("L4", "T4"), "gpu_count": 2, "min_vram_gb": 16},
        ),
        ("", {"gpu_count": 0, "disk_gb": 100, "kind": "on-demand", "name": "task"}),
        ("resources: {cpu: 4.., memory: 1TB, disk: 200GB..}", {"cpus": 4, "memory_gb": 1024}),
        ("resources: {disk: {size: 50GB}}", {"disk_gb": 50}),
        ("resources: {cpu: 'x86:8..'}", {"cpus": 8}),
        ("resources: {cpu: {arch: x86, count: {min: 3}}}", {"cpus": 3}),
        ("repos: ['.:/repo']\nworking_dir: /repo/sub", {"mounts": {"/repo": "mounts/repo"}}),
        ("spot_policy: auto", {"kind": "any"}),
        ("backends: [vastai, aws, azure]", {"providers": ("vast", "aws")}),
        ("max_price: 0.9\nmax_duration: 2h", {"max_price": Decimal("0.9"), "max_runtime": 7200}),
        ("nodes: 2\nstop_criteria: all-done", {"nodes": 2}),
        ("max_duration: off\nnodes: 1\nprivileged: false", {"max_runtime": None}),
        ("nvcc: true", {"image": "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-devel"}),
        ("env: [HF, A=b=c, 'K=${{ secrets.K }}']", {"env": {"A": "b=c"}, "secrets": ("HF", "K")}),
        ("env: {LR: 1e-3}", {"env": {"LR": "1e-3"}}),
    ],
)
def test_fields(yaml, more, expected):
    assert yaml.fields(task(more), *expected) == expected


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (gpu("1..8"), "resources.gpu: its upper bound is ignored"),
        ("resources: {shm_size: 24GB}", "resources.shm_size: is ignored"),
        ("python: 3.12", "python: is ignored"),
        ("ports: [6006]", "ports: is ignored"),
        ("startup_order: workers-first", "startup_order: is ignored"),
        ("stop_criteria: master-done", "stop_criteria: is ignored"),
        ("retry: {on_events: [error]}", "retry: is ignored"),
        ("regions: [eu-west-1]", "regions: is ignored"),
        ("backends: [gcp, azure]", "no market azure, so it is left out"),
        ("env: [HF]", "set GPUSCHED_SECRET_HF"),
    ],
)
def test_notes(yaml, more, words):
    assert words in yaml.notes(task(more))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("type: service\nport: 80", "runs only dstack's `type: task`"),
        ("commands: [a]\nresources: {gpu: 1}", "type: is ''"),
        ("type: task\nimage: a", "commands: is missing"),
        (task("resources: {cpu: 'arm:4'}"), "x86 cores"),
        (task("nodes: 2\nstop_criteria: master-done"), "stop_criteria: a job ends when all"),
        (task("volumes: [/a:/b]"), "volumes: "),
        (task("privileged: true"), "privileged: "),
        (task("entrypoint: python"), "entrypoint: "),
        (task("shell: /bin/zsh"), "shell: "),
        (task("spot_policy: cheap"), "spot_policy: expected one of"),
        (task("repos: ['https://h/r']"), "clones no repository"),
        (task("env: ['A=x${{ secrets.B }}']"), "only as a whole value"),
        (task(gpu("{total_memory: 160GB}")), "resources.gpu.total_memory"),
        (task("comands: [a]"), "comands: unknown field"),
    ],
)
def test_refusals(yaml, text, words):
    assert words in yaml.refusal(text)


def test_files_and_repositories(yaml):
    files = "[a.py, 'conf:/work/c', '../data:/data', {local_path: b, path: c/b}]"

    job = yaml.read(task(f"working_dir: /work\nrepos: [..]\nfiles: {files}")).spec

    assert copies(job) == [
        *(("..", "."), ("a.py", "a.py"), ("conf", "c")),
        *(("../data", "mounts/data"), ("b", "c/b")),
    ]
    assert job.mounts == {"/data": "mounts/data", "/work": "."}


def test_a_working_folder_with_no_files_is_the_images(yaml):
    job = yaml.read(task("image: mine\nworking_dir: /my app")).spec

    assert commands.separate(job.command) == ["mkdir -p '/my app' && cd '/my app'", "train"]

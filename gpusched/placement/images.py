"""Where a job runs in its container image, and what that image needs from a machine."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from gpusched import discovery
from gpusched.spec import JobSpec
from gpusched.spec.job import HOST_IMAGE

# cuda12.8, cuda-12.8.1, cuda12; or cu128 and cu1281, which are 12.8 too.
_CUDA = re.compile(
    r"(?<![a-z])(?:cuda[-_]?(9|1\d)(?:\.(\d))?(?!\d)|cu(?:da)?(1\d)(\d)\d?(?!\d))", re.ASCII
)
_TORCH = re.compile(r"torch[-_]?(?:([12])\.(\d\d?)|([12])(\d\d?)\d(?!\d))", re.ASCII)
_LEADING_VERSION = re.compile(r"v?(\d\d?)\.(\d\d?)(?!\d)", re.ASCII)
_ARM = re.compile(r"(?<![a-z])(arm64|aarch64|sbsa)")
_X86 = re.compile(r"(?<![a-z])(amd64|x86[-_]64)")
_X86_ONLY = ("pytorch/pytorch", "runpod/pytorch", "runpod/base", "tensorflow/tensorflow")

# NVIDIA's monthly images, and the first release with each CUDA version.
_NGC = ("pytorch", "tensorflow", "jax", "tensorrt", "tritonserver")
_NGC_CUDA = {
    (20, 6): 11.0, (20, 10): 11.1, (21, 2): 11.2, (21, 4): 11.3, (21, 7): 11.4, (21, 11): 11.5,
    (22, 1): 11.6, (22, 5): 11.7, (22, 9): 11.8, (23, 1): 12.0, (23, 3): 12.1, (23, 8): 12.2,
    (23, 11): 12.3, (24, 3): 12.4, (24, 6): 12.5, (24, 8): 12.6, (25, 1): 12.8, (25, 4): 12.9,
    (25, 8): 13.0, (25, 12): 13.1,
}  # fmt: skip

Version = tuple[int, int]


@dataclass(frozen=True)
class ImageNeeds:
    """None where the image's name does not tell."""

    min_cuda: float | None = None
    min_compute_capability: float | None = None
    cpu_arch: str | None = None
    max_compute_capability: float | None = None


class Reference(NamedTuple):
    registry: str | None  # None is Docker Hub
    repository: str
    tag: str


def is_vm(provider: str) -> bool:
    return discovery.capabilities(provider).virtual_machines


def uses_docker(spec: JobSpec, provider: str) -> bool:
    """Whether we start the job's image ourselves, on a virtual machine of this provider."""
    if not is_vm(provider) or spec.image == HOST_IMAGE:
        return False
    # The default image is for jobs that must find the same software on every market.
    may_rent_containers = not spec.providers or any(
        discovery.capabilities(name).rents and not is_vm(name) for name in spec.providers
    )
    return "image" in spec.model_fields_set or may_rent_containers


def runs_in_image(spec: JobSpec, provider: str) -> bool:
    """Whether a rental of this provider would run the job in its image."""
    return not is_vm(provider) or uses_docker(spec, provider)


def needs(spec: JobSpec) -> ImageNeeds:
    """The floors for a machine that runs the job in its image. The job's own floors win."""
    known, wanted = implied(spec), spec.placement
    return replace(
        known,
        min_cuda=wanted.min_cuda or known.min_cuda,
        min_compute_capability=wanted.min_compute_capability or known.min_compute_capability,
    )


def implied(spec: JobSpec) -> ImageNeeds:
    """What the image's name adds to the job's own floors. A floor of the job's, even 0, wins."""
    known, wanted = _read(spec.image), spec.placement
    if wanted.min_cuda is not None or not spec.gpu_count:
        known = replace(known, min_cuda=None)
    if wanted.min_compute_capability is not None or not spec.gpu_count:
        known = replace(known, min_compute_capability=None, max_compute_capability=None)
    return known


def cuda_too_old(spec: JobSpec, cuda: float) -> str:
    return (
        f"CUDA is {cuda:g}, and image {spec.image} needs {implied(spec).min_cuda:g};"
        " choose another image, or set placement.min_cuda"
    )


def wrong_capability(spec: JobSpec, capability: float) -> str:
    known = implied(spec)
    least = known.min_compute_capability or 0
    problem = f"needs {least:g}" if capability < least else "was built before such GPUs"
    return (
        f"compute capability is {capability:g}, and image {spec.image} {problem};"
        " choose another image, or set placement.min_compute_capability"
    )


def wrong_arch(spec: JobSpec, arch: str) -> str:
    return (
        f"CPU is {arch}, and image {spec.image} is built for {implied(spec).cpu_arch} only;"
        f" choose an image for {arch}"
    )


def parse(image: str) -> Reference:
    """Split a name as Docker does. A digest is dropped, since it tells nothing."""
    name = image.partition("@")[0]
    first, slash, rest = name.partition("/")
    is_registry = slash and (first == "localhost" or "." in first or ":" in first)
    repository, _, tag = (rest if is_registry else name).partition(":")
    return Reference(first if is_registry else None, repository, tag)


@lru_cache(maxsize=1024)
def _read(image: str) -> ImageNeeds:
    _, repository, tag = parse(image.lower())
    # A mirror puts its own folders in front.
    family = "/".join(repository.split("/")[-2:])
    maker, _, product = family.rpartition("/")
    leading, cuda = _version(_LEADING_VERSION.match(tag)), _cuda(f"{product}:{tag}")
    arch = "amd64" if family in _X86_ONLY or _X86.search(tag) else None
    if _ARM.search(tag):
        arch = "arm64"

    if maker == "nvidia" and product in _NGC and leading:
        cuda = max((v for first, v in _NGC_CUDA.items() if first <= leading), default=None)
        return ImageNeeds(cuda, cuda and (7.5 if cuda >= 12.8 else 6.0), arch)
    if family == "nvidia/cuda" and leading:
        cuda = leading[0] + leading[1] / 10
    if cuda is None:
        return ImageNeeds(cpu_arch=arch)
    # A bare cuda12 may well be 12.8, so it does not tell PyTorch's build.
    if "torch" not in f"{product}:{tag}" or cuda == 12:
        # The toolkit's own floor. It has no ceiling, since its libraries can compile for new GPUs.
        return ImageNeeds(cuda, 7.5 if cuda >= 13 else 5.0 if cuda >= 12 else None, arch)
    # Elsewhere a leading version is the image's own, not PyTorch's.
    named = leading if family in ("pytorch/pytorch", "runpod/pytorch", "vastai/pytorch") else None
    least, greatest = _torch_capabilities(_version(_TORCH.search(tag)) or named, cuda)
    return ImageNeeds(cuda, least, arch, greatest)


def _version(found: re.Match[str] | None) -> Version | None:
    if found is None:
        return None
    major, minor = [*filter(None, found.groups()), "0"][:2]
    return int(major), int(minor)


def _cuda(name: str) -> float | None:
    versions = filter(None, map(_version, _CUDA.finditer(name)))
    return max((major + minor / 10 for major, minor in versions), default=None)


def _torch_capabilities(torch: Version | None, cuda: float) -> tuple[float | None, float | None]:
    """PyTorch's builds hold code for a fixed list of GPUs, which goes with the CUDA version."""
    if cuda >= 12.8:
        has_volta = cuda < 13 and torch is not None and (2, 8) <= torch <= (2, 10)
        return 7.0 if has_volta else 7.5, None
    return 5.0 if cuda >= 12 else None, 9.0 if cuda >= 11.8 else 8.9 if cuda >= 11 else 7.5

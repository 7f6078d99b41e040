"""What a job's container image needs from a machine."""

from dataclasses import dataclass

from gpusched.spec import JobSpec
from gpusched.spec.job import DEFAULT_IMAGE


@dataclass(frozen=True)
class ImageNeeds:
    """None where the image's name does not tell."""

    min_cuda: float | None = None
    min_compute_capability: float | None = None
    cpu_arch: str | None = None


def needs(spec: JobSpec) -> ImageNeeds:
    """The floors for a machine that runs the job in its image. The job's own floors win."""
    known = ImageNeeds(12.8, 7.5, "amd64") if spec.image == DEFAULT_IMAGE else ImageNeeds()
    wanted = spec.placement
    return ImageNeeds(
        known.min_cuda if wanted.min_cuda is None else wanted.min_cuda,
        known.min_compute_capability
        if wanted.min_compute_capability is None
        else wanted.min_compute_capability,
        known.cpu_arch,
    )

"""What users write: jobs, as files, flags or keyword arguments."""

from gpusched.spec.files import read_job_file
from gpusched.spec.job import Cluster, JobSpec, PathRule, Placement
from gpusched.spec.parse import parse_job
from gpusched.spec.sweep import Variant, expand_sweep

__all__ = [
    "Cluster",
    "JobSpec",
    "PathRule",
    "Placement",
    "Variant",
    "expand_sweep",
    "parse_job",
    "read_job_file",
]

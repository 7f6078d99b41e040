"""The classes of gpuqueue and mle-scheduler, so that a script changes only its import line."""

from gpusched.compat.gpuqueue import JobSubmitter
from gpusched.compat.mle_job import MLEJob
from gpusched.compat.mle_queue import MLEQueue

__all__ = ["JobSubmitter", "MLEJob", "MLEQueue"]

"""The classes of gpuqueue and mle-scheduler, so that a script changes only its import line."""

"""The steps that start, monitor and stop a job on its machine, and collect its results."""

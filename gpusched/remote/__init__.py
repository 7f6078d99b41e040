"""Everything done on a machine: the shell, the runner, transfers and probes."""

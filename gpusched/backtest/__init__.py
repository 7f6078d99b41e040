"""Replays timing policies on recorded markets. The `gpusched` row calls the live policy."""

from gpusched.backtest.report import run_files, run_history

__all__ = ["run_files", "run_history"]

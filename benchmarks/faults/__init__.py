"""A seeded fault campaign on real processes and simulated markets; see docs/faults.md."""

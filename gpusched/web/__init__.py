"""The read-only dashboard, with /metrics and /healthz. It reads stores, and never a provider."""

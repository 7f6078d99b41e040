"""The dashboard, with /metrics and /healthz. It reads stores, and never a provider."""

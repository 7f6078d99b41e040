"""Google Compute Engine, through plain REST: spot and on-demand VMs."""

from gpusched.providers.gcp.adapter import Gcp

__all__ = ["Gcp"]

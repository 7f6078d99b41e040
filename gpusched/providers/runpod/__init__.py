"""Runpod, through REST v2: on-demand pods, priced per GPU."""

from gpusched.providers.runpod.adapter import Runpod

__all__ = ["Runpod"]

"""Scans providers for offers, and matches waiting jobs to them."""

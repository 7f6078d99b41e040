"""Models and queries. Every function takes the caller's transaction."""

from sqlalchemy.orm import Session

__all__ = ["Session"]

"""Models and queries. Every function takes the caller's transaction."""

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

__all__ = ["IntegrityError", "Session"]

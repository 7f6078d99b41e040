"""On whose behalf a call is made, and what that person may do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpusched.errors import Forbidden

# It owns what was added without a token: on the installation itself, or through the broker.
DEFAULT_OWNER = "default"
GRANTS = ("secrets", "pools", "urls", "volumes")


@dataclass(frozen=True)
class Actor:
    name: str = DEFAULT_OWNER
    is_admin: bool = True
    grants: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by the names in GRANTS

    @property
    def is_user(self) -> bool:
        return self.name != DEFAULT_OWNER

    @property
    def called(self) -> str:
        return self.name if self.is_user else "the user"

    @property
    def scope(self) -> str | None:
        """The only owner whose records it may see. None means all."""
        return None if self.is_admin else self.name

    def may_use(self, grant: str, name: str) -> bool:
        return self.is_admin or name in self.grants.get(grant, ())

    def signed(self, deed: str) -> str:
        """For the history, such as "queued by ada"."""
        return f"{deed} by {self.name}" if self.is_user else deed

    def require_admin(self, to_do: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"only an admin may {to_do}")

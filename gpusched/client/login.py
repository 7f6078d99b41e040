"""Choosing between this computer's installation and a server, and keeping a login."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from gpusched import protocol
from gpusched.errors import InputError
from gpusched.files import replacing
from gpusched.settings import Settings, checked_settings
from gpusched.text import is_loopback

if TYPE_CHECKING:
    from gpusched.client.backend import Backend

LOCAL = "local"  # as GPUSCHED_API_URL, it sets a stored login aside
LOGIN_FILE = "login.json"


@dataclass(frozen=True)
class Login:
    url: str
    token: str = field(repr=False)
    allow_http: bool = False

    def __post_init__(self) -> None:
        if not self.token:
            raise InputError(
                f"there is no token for {self.url}; run `gpusched login {self.url}`, or set"
                " GPUSCHED_API_TOKEN"
            )
        if not (self.token.isascii() and self.token.isprintable()) or " " in self.token:
            raise InputError("the token has a character that no token has; copy it again")
        require_encryption(self.url, self.allow_http)

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(asdict(self)).encode())

    @classmethod
    def load(cls, path: Path) -> "Login | None":
        try:
            stored = json.loads(path.read_bytes())
            return cls(stored["url"], stored["token"], stored["allow_http"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} cannot be read; run `gpusched login` again") from None


def server_url(typed: str) -> str:
    """Takes a bare host name too, and the address of the API in place of the dashboard's."""
    url = typed.strip()
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("", "http", "https") or parts.username or parts.query:
        raise InputError("the server's URL must look like https://gpus.example.org, with no login")
    scheme = parts.scheme or ("http" if is_loopback(host) else "https")
    return (
        f"{scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix(protocol.PREFIX)}"
    )


def require_encryption(url: str, allow_http: bool) -> None:
    parts = urlsplit(url)
    if parts.scheme == "http" and not (allow_http or is_loopback(parts.hostname or "")):
        raise InputError(
            f"{url} would get your token unencrypted; use https, or accept that with"
            " `gpusched login --allow-http` or GPUSCHED_API_ALLOW_HTTP=true"
        )


def names_a_server(settings: Settings) -> bool:
    if settings.api_url is None:
        return (settings.home / LOGIN_FILE).exists()
    return settings.api_url != LOCAL


def login_of(settings: Settings) -> Login | None:
    """A stored token is never sent to another server than its own."""
    given = settings.api_token.get_secret_value().strip() if settings.api_token else None
    if settings.api_url == LOCAL:
        return None
    stored = Login.load(settings.home / LOGIN_FILE)
    if settings.api_url is None and stored is None:
        if given:
            raise InputError("GPUSCHED_API_TOKEN is set, and GPUSCHED_API_URL is not")
        return None
    url = server_url(settings.api_url or (stored.url if stored else ""))
    if stored is None or stored.url != url:
        return Login(url, given or "", settings.api_allow_http)
    return Login(url, given or stored.token, settings.api_allow_http or stored.allow_http)


def connect(**overrides: Any) -> "Backend":
    """Settings come from the environment, and keyword arguments override them."""
    settings = checked_settings(overrides)
    names_a_database = overrides.get("database_url") and not overrides.get("api_url")
    if not names_a_database and (login := login_of(settings)):
        from gpusched.client.http_backend import HttpBackend

        return HttpBackend(login, settings)
    from gpusched.client.local_backend import LocalBackend  # loads the database's code
    from gpusched.services.caller import Caller

    return LocalBackend(Caller(settings, **overrides))

"""Collects the configured keys and passwords, so that no job's inputs can contain one."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from pydantic import SecretStr

from gpusched import discovery
from gpusched.settings import (
    PROVIDER_FIELDS,
    SECRET_PREFIX,
    Settings,
    env_file,
    file_variables,
    revealed,
    variable_of,
)
from gpusched.settings.providers import is_secret

_SHORTEST = 8  # a shorter value turns up in any large file by chance
_LONGEST_WORD = 15
_LARGEST_KEY_FILE = 1 << 20  # a kubeconfig may hold many clusters
_KEYS = (
    *(variable_of(name) for name, (kind, _) in PROVIDER_FIELDS.items() if is_secret(kind)),
    *(variable_of(f"{name}_api_key") for name in discovery.installed().broken),
    *(
        "GPUSCHED_API_TOKEN",
        "GPUSCHED_ENCRYPTION_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ),
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_CONNECTION_STRING"),
)
_LOGINS = ("GPUSCHED_WEB_BASIC_AUTH", "FLOWER_BASIC_AUTH")
_URLS = (
    *("GPUSCHED_DATABASE_URL", "GPUSCHED_BROKER_URL", "GPUSCHED_STORAGE_URL"),
    *("DATABASE_URL", "REDIS_URL"),
)
_PASSWORD_IN_URL = re.compile(r"://[^:/@]*:([^/]+)@|[?&]password=([^&]+)")
_KEY_IN_FILE = re.compile(
    rb'(?:aws_secret_access_key|aws_session_token|private_key_id|refresh_token)[" ]*[=:][" ]*'
    rb'([^\s"]{8,})'
)
_KEY_IN_KUBECONFIG = re.compile(rb"""\b(?:token|client-key-data)"?: *["']?([^\s"',}]{16,})""")
_KEY_FILES = {
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}


@dataclass(frozen=True)
class Keys:
    """`texts` maps each secret to a description that is safe to show."""

    texts: Mapping[bytes, str] = field(default_factory=dict, repr=False)
    env_file: Path | None = None

    def first_in(self, chunks: Iterable[bytes]) -> str | None:
        """The description of the first secret found, or None after reading every chunk."""
        tail, longest = b"", max(map(len, self.texts), default=1)
        for chunk in chunks:
            seam = tail + chunk[:longest]
            for text, name in self.texts.items():
                if text in chunk or (tail and text in seam):
                    return name
            tail = (tail + chunk[-longest:])[-longest:]
        return None


def configured(settings: Settings) -> Keys:
    """Includes the secrets that another source overrides, since they may still be valid."""
    given = [*file_variables().items(), *os.environ.items()]
    for name, value in settings:
        if isinstance(value, SecretStr) or name == "storage_url":
            given.append((variable_of(name), revealed(value)))
    texts = {
        text.encode(errors="surrogateescape"): f"the value of {name}"
        for name, value in given
        if value and value.strip()
        for text in _search_strings(name.upper(), value.strip())
    }
    for name, pool in settings.pools.items():
        for key, value in pool:
            if isinstance(value, SecretStr) and len(value) >= _SHORTEST:
                texts[os.fsencode(value.get_secret_value())] = f"the value of pools.{name}.{key}"
    for url in settings.notify_urls:
        texts[os.fsencode(url)] = "a URL of GPUSCHED_NOTIFY_URLS"
    for path in _key_files(settings):
        with suppress(OSError):
            is_small = path.is_file() and path.stat().st_size <= _LARGEST_KEY_FILE
            if is_small and len(content := path.read_bytes().strip()) >= _SHORTEST:
                parts = [content, *_KEY_IN_FILE.findall(content)]
                parts += _KEY_IN_KUBECONFIG.findall(content)
                texts |= dict.fromkeys(parts, f"the credentials of {path}")
    return Keys(texts, env_file().resolve())


def _search_strings(name: str, value: str) -> Iterator[str]:
    """The strings that would reveal the value and are unlikely to occur in a file by chance."""
    passwords = []
    if name in _KEYS or name.startswith(SECRET_PREFIX):
        if len(value) >= _SHORTEST:
            yield value
        else:
            yield from (f"{name}={quote}{value}" for quote in ("", '"', "'"))
    elif name in _LOGINS:
        logins = [login.strip() for login in value.split(",")]
        yield from (login for login in logins if len(login) >= _SHORTEST)
        passwords = [login.partition(":")[2] for login in logins]
    elif name in _URLS and (found := _PASSWORD_IN_URL.search(value)):
        yield found[0]
        passwords = [found[1] or found[2], unquote(found[1] or found[2])]
    for password in passwords:
        is_word = password.isalpha() and len(password) <= _LONGEST_WORD  # such as "postgres"
        if len(password) >= _SHORTEST and not is_word:
            yield password


def _key_files(settings: Settings) -> Iterator[Path]:
    names = [*map(os.environ.get, _KEY_FILES), *_KEY_FILES.values()]
    for pool in settings.pools.values():
        names += pool.key_files()
    return (Path(os.path.expanduser(name)) for name in names if name)

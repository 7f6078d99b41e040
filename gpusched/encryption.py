"""Encrypts users' secrets with a key that is kept outside the database."""

import hashlib
import os
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING

from gpusched.errors import InputError
from gpusched.files import replacing
from gpusched.settings import Settings

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_FILE = "encryption.key"
_NONCE_BYTES = 12


def _cipher(settings: Settings) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    given = settings.encryption_key
    key = given.get_secret_value() if given else (settings.home / KEY_FILE).read_text()
    return AESGCM(hashlib.sha256(key.strip().encode()).digest())


def _make_key_file(settings: Settings) -> None:
    """Of several processes that do so at once, the first wins."""
    draft = settings.home / f"{KEY_FILE}.{secrets.token_hex(4)}"
    with replacing(draft) as file:
        file.write(secrets.token_hex(32).encode())
        file.flush()
        os.fsync(file.fileno())
    with suppress(FileExistsError):
        os.link(draft, settings.home / KEY_FILE)
    draft.unlink()


def encrypt(settings: Settings, owner: str, name: str, value: str) -> bytes:
    """The result is bound to the owner and the name, so it is of no use in another row."""
    if settings.encryption_key is None and not (settings.home / KEY_FILE).exists():
        _make_key_file(settings)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _cipher(settings).encrypt(nonce, value.encode(), f"{owner} {name}".encode())


def decrypt(settings: Settings, owner: str, name: str, ciphertext: bytes) -> str:
    from cryptography.exceptions import InvalidTag

    nonce, rest = ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:]
    try:
        return _cipher(settings).decrypt(nonce, rest, f"{owner} {name}".encode()).decode()
    except (InvalidTag, FileNotFoundError):
        raise InputError(
            f"the secret {name} was stored with another key; give every process the same"
            f" GPUSCHED_ENCRYPTION_KEY, or run `gpusched secrets set {name}` again"
        ) from None

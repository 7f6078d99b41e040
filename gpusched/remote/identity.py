"""The key with which this installation logs in to its rentals."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from gpusched.files import ensure_content


def generate() -> tuple[str, str]:
    """A new private key in OpenSSH's format, and its line for authorized_keys."""
    # Imported here because it is slow, and needed once in an installation's life.
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
    )
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return private.decode(), f"{public.decode()} gpusched"


@dataclass(frozen=True)
class Identity:
    private_key: str = field(repr=False)
    folder: Path

    def key_file(self) -> Path:
        key = self.private_key.encode()
        path = self.folder.absolute() / f"id-{hashlib.sha256(key).hexdigest()[:12]}"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ensure_content(path, key)
        return path

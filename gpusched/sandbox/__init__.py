"""GPU markets on loopback, for rehearsals and tests. Jobs on it run on this machine."""

import warnings

from cryptography.utils import CryptographyDeprecationWarning

with warnings.catch_warnings():
    # asyncssh names old ciphers as it loads; the sandbox uses none of them.
    warnings.simplefilter("ignore", CryptographyDeprecationWarning)
    from gpusched.sandbox.server import MARKETS, Sandbox
    from gpusched.sandbox.standalone import serve

__all__ = ["MARKETS", "Sandbox", "serve"]

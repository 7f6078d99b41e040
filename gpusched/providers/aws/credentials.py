"""The keys that sign calls: gpusched's own settings, or else wherever AWS's tools look."""

import os
import threading
from typing import Any

from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as NoConnection

from gpusched.providers.aws import AwsConfig
from gpusched.providers.base import AuthError, Declined, fingerprint


class Credentials:
    def __init__(self, config: AwsConfig, timeout_s: float) -> None:
        key, secret = config.access_key_id, config.secret_access_key
        if (key is None) != (secret is None):
            raise AuthError(
                "set both GPUSCHED_AWS_ACCESS_KEY_ID and GPUSCHED_AWS_SECRET_ACCESS_KEY"
            )
        self._given: Any = None
        if key and secret:
            self._given = ReadOnlyCredentials(
                key.get_secret_value(), secret.get_secret_value(), None
            )
        self._profile = config.profile
        self._timeout_s = timeout_s
        self._found: Any = None
        self._lock = threading.Lock()

    def identity(self) -> str:
        """Changes with the key or the profile, but not when a temporary key is renewed."""
        lasting_key = None if os.getenv("AWS_SESSION_TOKEN") else os.getenv("AWS_ACCESS_KEY_ID")
        chosen = self._given.access_key if self._given else self._profile
        return fingerprint(chosen or lasting_key or os.getenv("AWS_PROFILE") or "default")

    def current(self) -> Any:
        """botocore's `access_key`, `secret_key` and `token`. Raises only Declined."""
        if self._given:
            return self._given
        try:
            with self._lock:
                self._found = found = self._found or self._search()
            if found:
                return found.get_frozen_credentials()
            cause = "none were found"
        except (NoConnection, HTTPClientError):
            raise Declined("aws's token service did not answer") from None
        except (BotoCoreError, ClientError, RuntimeError, OSError, ValueError) as error:
            cause = type(error).__name__  # its text may quote a key
        raise AuthError(
            f"aws has no usable credentials ({cause}) for GPUSCHED_AWS_REGIONS: set"
            " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or GPUSCHED_AWS_PROFILE"
        )

    def _search(self) -> Any:
        from botocore.config import Config
        from botocore.session import Session

        session = Session(profile=self._profile)
        # AWS_ENDPOINT_URL may name a bucket's service, which must not be asked to assume a role.
        session.set_config_variable("ignore_configured_endpoint_urls", True)
        session.set_default_client_config(
            Config(connect_timeout=self._timeout_s, read_timeout=self._timeout_s)
        )
        return session.get_credentials()

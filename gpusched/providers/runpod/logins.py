"""Registry logins, which a pod can name only once they are stored in the Runpod account."""

import hmac
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

import requests

from gpusched.providers.base import (
    AuthError,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.providers.http import ApiClient
from gpusched.providers.runpod import replies


class Logins:
    def __init__(self, api: ApiClient, call: Callable[..., requests.Response], key: str) -> None:
        self._api, self._call, self._key = api, call, key

    def stored_id(self, secret_name: str, user: str, password: str) -> str:
        """Store the login unless it is there. Raises only Declined, since no pod is made."""
        # Runpod never returns a login, so its name must tell whether it is this one. The digests
        # are keyed, so that those who see the name cannot test guesses of the password.
        family = f"gpusched-{self._digest(f'{secret_name}:{user}')}-"
        name = family + self._digest(f"{user}:{password}")
        try:
            stored = self._list()
            if name not in stored:
                self._delete([id for each, id in stored.items() if each.startswith(family)])
                return self._store(name, user, password)
            return stored[name]
        except RateLimited as error:
            raise RateLimited("waiting for the rate limit on runpod", error.retry_after_s) from None
        except (AuthError, InvalidRequest):
            raise
        except ProviderError:  # its words may repeat what was sent
            raise OfferUnavailable("runpod failed to store the image_login") from None

    def _digest(self, text: str) -> str:
        return hmac.new(self._key.encode(), text.encode(), "sha256").hexdigest()[:16]

    def _list(self) -> dict[str, str]:
        response = self._call("GET", "/registries")
        _check_scope(response)
        return {each.name: each.id for each in self._api.read(replies.Logins, response).registries}

    def _delete(self, outdated_ids: list[str]) -> None:
        """Earlier passwords. Runpod keeps one that a pod still uses."""
        for each in outdated_ids:
            with suppress(ProviderError):
                self._call("DELETE", f"/registries/{quote(each, safe='')}")

    def _store(self, name: str, user: str, password: str) -> str:
        body = {"name": name, "username": user, "password": password}
        response = self._call("POST", "/registries", json=body)
        if response.status_code == 201:
            return self._api.parse(replies.Login, self._api.json(response)).id
        _check_scope(response)
        if stored_by_another_worker := self._list().get(name):
            return stored_by_another_worker
        raise InvalidRequest(f"runpod did not store the image_login (HTTP {response.status_code})")


def _check_scope(response: requests.Response) -> None:
    if response.status_code == 403:
        raise InvalidRequest("image_login: RUNPOD_API_KEY may not use Runpod's registry logins")

"""Turns an HTTP exchange into JSON that holds no secret, address or detail of the account.

A string is masked unless its field is listed here, so a field that a provider adds is safe.
Masked values keep their type, so that the adapters can still read the reply.
"""

import hashlib
import ipaddress
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import requests

from gpusched.providers.recording import Exchange

MASK = "redacted.invalid"  # also passes for a host name, and never resolves
OUR_PUBLIC_KEY = "ssh-ed25519 redacted"
LONGEST_TEXT = 2000


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


# Hardware, prices, places, states, times and search terms, and the names of our own machines.
_PLAIN = _any_of(
    """
    id name label tags gpusched source podId image image_uuid type kind zone targetLink
    status state actual_status cur_state intended_status next_state operationType runtype
    gpu_name gpu_names gpu_array gpu_type cpu_arch cpus disk interconnect cuda_version version
    os os_options architecture guestAcceleratorType partitions verification deployment_type
    geolocation cc region display_name cloud dataCenterId countryCodes serviceRegions availability
    shade_instance_type rental_type hourly_price cost_estimate currency allowed_coins
    description usageType usageUnit units diskSizeGb HostPort tcp_ports return_completed
    createdAt created_at active_at deleted_at insertTime (creation|lastStart|lastStop)Timestamp
    (start|end)Time (min)?[cC]udaVersion dataCenterIds ports limit count order order_by filter
    select_filters machineType diskType provisioningModel instanceTerminationAction seconds
    Instance(Id|Ids|Type|Types|Lifecycle) Name Code Manufacturer Location AvailabilityZone
    Supported(Architectures|UsageClasses|Strategies) (Root)?DeviceName (Spot|Max)Price Timestamp
    LaunchTime StateTransitionReason instanceType regionCode unit USD
    """
)
_PROSE = _any_of(
    "code error errors error_code msg [mM]essage reason detail title status_(msg|details)"
)
_PAGE_TOKEN = _any_of("next_token after_token nextCursor cursor nextPageToken pageToken NextToken")
_SECRET_FIELD = _any_of("(?i)key pass token secret login auth")
_ACCOUNT_FIELD = _any_of(
    """
    (?i)user owner account client team host_id credit balance latitude longitude env registry
    totals total_instances (record|pod)count
    """
)
_ACCOUNT_PATH = _any_of("user account wallet balance ssh registr")
_KEPT_HEADER = _any_of("(?i)content-type retry-after .*ratelimit.*")

_ADDRESS = re.compile(r"[\w.+-]+@[\w.-]+|\d{1,3}(\.\d{1,3}){3}|(?<=://)[^/\s]+")
_MAYBE_IPV6 = re.compile(r"[0-9a-f]*:[0-9a-f:]+", re.I)
_RISKY_IN_PROSE = re.compile(
    r"\b([a-z0-9-]+\.)+[a-z]{2,}\b"  # a host name
    r"|(?<![\w+=-])(?!gs-)(?=[\w+=-]*\d)[\w+=-]{20,}"  # a token that is not our label
    r"|\d{9,}|\$ ?\d[\d.,]*"  # an account's number or its balance
    r"|(?<=password)\W+\S+",
    re.I,
)


def redact(exchange: Exchange, public_key: str, secrets: Iterable[str] = ()) -> dict[str, Any]:
    """`secrets` are masked besides the call's own key. `status` is None if no reply came."""
    keys = (value.removeprefix("Bearer ") for value in exchange.headers.values())
    redactor = _Redactor(exchange.path, public_key, [*secrets, *keys])
    entry = {
        "method": exchange.method,
        "path": redactor.plain(unquote(exchange.path)),
        "query": redactor.value({k: str(v) for k, v in (exchange.params or {}).items()}),
        "sent": redactor.value(exchange.json),
        "status": None,
    }
    return entry if exchange.response is None else entry | redactor.reply(exchange.response)


class _Redactor:
    def __init__(self, path: str, public_key: str, secrets: list[str]) -> None:
        self._path, self._secrets = path, secrets
        self._is_about_account = bool(_ACCOUNT_PATH.search(path))
        self._public_key = public_key.split()[:2]

    def reply(self, response: requests.Response) -> dict[str, Any]:
        headers = {k: v for k, v in response.headers.items() if _KEPT_HEADER.fullmatch(k)}
        head = {"status": response.status_code, "headers": headers}
        try:
            data = json.loads(response.text)
            self._learn_secrets(data)
            return head | {"json": self.value(data)}
        except (ValueError, RecursionError):
            text = response.text.strip()
            if text.startswith("<"):  # a web page may greet the user by name
                return head | {"text": f"<html>{MASK}</html>"}
            is_data = text.startswith(("{", "[")) or (response.ok and self._is_about_account)
            return head | {"text": MASK if text and is_data else self._prose(text)}

    def _learn_secrets(self, data: Any, field: str = "") -> None:
        """A message may repeat what another field of the same reply holds."""
        if isinstance(data, dict):
            for name, each in data.items():
                self._learn_secrets(each, name)
        elif isinstance(data, list):
            for each in data:
                self._learn_secrets(each, field)
        elif isinstance(data, str) and len(data) > 5 and _SECRET_FIELD.search(field):
            self._secrets.append(data)

    def value(self, data: Any, field: str = "") -> Any:
        if isinstance(data, dict):
            is_private = _ACCOUNT_FIELD.search(field)  # and then so is all that it holds
            return {
                self.plain(name): self.value(each, field if is_private else name)
                for name, each in data.items()
            }
        if isinstance(data, list | tuple):
            return [self.value(each, field) for each in data]
        if isinstance(data, str):
            return data and self._string(data, field)
        if isinstance(data, int | float) and not isinstance(data, bool):
            return int(data > 0) if self._is_private(field) else data
        return data

    def _is_private(self, field: str) -> bool:
        if self._is_about_account:
            is_currency = field == "name" and self._path.endswith("/wallets")
            return not is_currency and not _PROSE.fullmatch(field)
        return bool(_ACCOUNT_FIELD.search(field))

    def _string(self, text: str, field: str) -> str:
        if text.split()[:2] == self._public_key:
            return OUR_PUBLIC_KEY
        if _PAGE_TOKEN.fullmatch(field):  # these must stay distinct, and may encode the account
            digest = hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
            return text if text.startswith("page-") else f"page-{digest}"
        if _PROSE.fullmatch(field):
            return self._prose(text)
        if self._is_private(field):
            with suppress(ValueError):
                return str(int(float(text) > 0))
            return MASK
        return self.plain(text) if _PLAIN.fullmatch(field) else MASK

    def plain(self, text: str) -> str:
        text = re.sub(r"projects/[^/\s'\"]+", "projects/redacted", text)
        return _MAYBE_IPV6.sub(_mask_ipv6, _ADDRESS.sub(MASK, text[:LONGEST_TEXT]))

    def _prose(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, MASK)
        return _RISKY_IN_PROSE.sub(MASK, self.plain(text))


def _mask_ipv6(found: re.Match[str]) -> str:
    for candidate in (found[0], found[0].rstrip(":"), found[0].rpartition(":")[0]):
        with suppress(ValueError):
            ipaddress.IPv6Address(candidate)
            return MASK
    return found[0]

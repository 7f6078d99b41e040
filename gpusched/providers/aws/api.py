"""Calls to AWS. botocore writes, signs and reads them, and gpusched's HTTP client sends them.

botocore's own client would resend a call, follow AWS_ENDPOINT_URL, and accept a reply of any size.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

import requests
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.loaders import Loader
from botocore.model import ServiceModel
from botocore.parsers import create_parser
from botocore.serialize import create_serializer
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_pascal

from gpusched.providers import recording
from gpusched.providers.aws import errors
from gpusched.providers.aws.credentials import Credentials
from gpusched.providers.base import AuthError, ProviderContext, ProviderError, RateLimited
from gpusched.providers.http import ApiClient, Model

Json = dict[str, Any]
GAPS_S = {"RunInstances": 0.5, "StartInstances": 0.5}  # AWS allows two a second in each region
URGENT = ("TerminateInstances",)


class Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal)


@cache
def service_model(service: str) -> Any:
    return ServiceModel(Loader().load_service_model(service, "service-2"), service)


def filters(**values: list[str]) -> list[Json]:
    return [{"Name": name.replace("_", "-"), "Values": each} for name, each in values.items()]


class Api:
    """One service in one region."""

    def __init__(
        self,
        service: str,
        region: str,
        url: str | None,
        credentials: Credentials,
        context: ProviderContext,
    ) -> None:
        self._service, self._region, self._credentials = service, region, credentials
        host = "api.pricing" if service == "pricing" else service
        url = url or f"https://{host}.{region}.amazonaws.com"
        self._http = ApiClient("aws", url, {}, context.limiter, context.timeout_s)

    def call(self, action: str, **parameters: Any) -> Json:
        """Send once. The reply is plain JSON, with `Tags` as a mapping and `PriceList` decoded."""
        http, operation = self._http, service_model(self._service).operation_model(action)
        bucket = f"aws:{self._region}:{action}"
        http.limiter.take(bucket, GAPS_S.get(action, 0), urgent=action in URGENT)
        keys = self._credentials.current()
        secrets = [each for each in (keys.access_key, keys.secret_key, keys.token) if each]
        request = self._signed(operation, parameters, keys)
        response, reply = None, None
        try:
            response = http.transmit("POST", "/", headers=dict(request.headers), data=request.body)
            reply = _read(operation, response)
        finally:
            self._announce(action, parameters, secrets, response, reply)
        if "Error" not in reply:
            return reply
        code, words = reply["Error"]["Code"], reply["Error"]["Message"]
        message = http.clean(f"aws refused {action} in {self._region}: {code}: {words}", secrets)
        if code in errors.THROTTLED:
            wait_s = http.retry_after(response)
            http.limiter.hold(bucket, wait_s)
            raise RateLimited(message, wait_s)
        if (error := errors.error_type(code)) is AuthError:
            message += "; check the credentials, their policy and GPUSCHED_AWS_REGIONS"
        raise error(message)

    def read(self, model: type[Model], data: Any) -> Model:
        return self._http.parse(model, data)

    def rows(self, action: str, field: str, **parameters: Any) -> Iterator[Any]:
        """The list in `field`, from every page."""
        tokens = set()
        while True:
            page = self.call(action, **parameters)
            if not isinstance(page.get(field), list):
                raise ProviderError(f"aws answered {action} without its {field}")
            yield from page[field]
            if not (token := page.get("NextToken")):
                return
            if token in tokens:
                raise ProviderError("aws sent the same page twice")
            tokens.add(token)
            parameters["NextToken"] = token

    def _signed(self, operation: Any, parameters: Json, keys: Any) -> Any:
        serializer = create_serializer(operation.metadata["protocol"])
        written = serializer.serialize_to_request(parameters, operation)
        request = AWSRequest("POST", f"{self._http.base_url}/", written["headers"], written["body"])
        SigV4Auth(keys, self._service, self._region).add_auth(request)
        return request.prepare()

    def _announce(
        self,
        action: str,
        parameters: Json,
        secrets: list[str],
        response: requests.Response | None,
        reply: Json | None,
    ) -> None:
        """A transcript can mask only JSON, so it gets the call as botocore sees it."""
        if response is not None and reply is not None:
            response._content = json.dumps(reply).encode()
        path, keys = f"/{self._region}/{action}", {f"key {n}": k for n, k in enumerate(secrets)}
        recording.announce(
            recording.Exchange("aws", "POST", path, None, _plain(parameters), keys, response)
        )


def _read(operation: Any, response: requests.Response) -> Json:
    """An error is {"Error": {"Code", "Message"}}. Raises for a reply that is not AWS's own."""
    status, protocol = response.status_code, operation.metadata["protocol"]
    received = {"status_code": status, "headers": response.headers, "body": response.content}
    # botocore takes any XML for an empty reply, and has no one error for what it cannot read.
    with suppress(Exception):
        reply = create_parser(protocol).parse(received, operation.output_shape)
        if status >= 400 and not (code := reply["Error"]["Code"]).isdigit():
            words = re.sub(r"arn:\S+|Encoded authorization.*", "...", reply["Error"]["Message"])
            return {"Error": {"Code": code, "Message": words}}
        opening = f"<{operation.name}Response" if protocol == "ec2" else "{"
        if status == 200 and opening.encode() in response.content[:200]:
            reply.pop("ResponseMetadata", None)
            return dict(_plain(reply))
    raise ProviderError(f"aws answered {operation.name} with HTTP {status} and an unreadable reply")


def _plain(data: Any, field: str = "") -> Any:
    if isinstance(data, dict):
        return {name: _plain(each, name) for name, each in data.items()}
    if isinstance(data, list) and field == "Tags":
        return {tag["Key"]: tag.get("Value", "") for tag in data}
    if isinstance(data, list):
        return [_plain(each, field) for each in data]
    if field == "PriceList":
        with suppress(ValueError):
            return json.loads(data)
    return data.isoformat() if isinstance(data, datetime) else data

"""Calls to a cluster's API. They go through kubectl, which knows every way of logging in."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpusched.providers.base import AuthError, ProviderError
from gpusched.providers.kubernetes.credentials import has_service_account
from gpusched.text import plain

Json = dict[str, Any]

_LONGEST_MESSAGE = 400
_SERVER_ERROR = re.compile(r"^Error from server(?: \((\w+)\))?: (.*)", re.MULTILINE | re.DOTALL)
_INVALID = re.compile(r"^The \w+ (\"[^\"]*\" )?is invalid.*", re.MULTILINE | re.DOTALL)
_UNREADABLE_CONFIG = re.compile(r'error loading config file "[^"]*"')
_NO_LOGIN = re.compile(
    r"You must be logged in|getting credentials:|failed to verify certificate|^error: stat "
    r'|context was not found|context ".*" does not exist|no server found|invalid configuration',
    re.MULTILINE,
)
_LOG_LINE = re.compile(r"^[IWE]\d{4} .*\n", re.MULTILINE)


class ApiError(ProviderError):
    """The server answered with an error. `reason` is Kubernetes' word for it, such as NotFound."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(plain(message)[:_LONGEST_MESSAGE])
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Kubectl:
    """It holds no secret, and only text, so that it can be stored with a machine."""

    program: str
    kubeconfig: str  # empty for kubectl's default
    context: str  # empty for the service account of the pod that we run in
    namespace: str

    def argv(self) -> list[str]:
        """The start of every command line. Raises AuthError if it could not work on this host."""
        if not (program := shutil.which(os.path.expanduser(self.program))):
            raise AuthError(
                f"{self.program} is not installed here; a Kubernetes pool needs it on every worker"
            )
        argv = [program, f"--namespace={self.namespace}"]
        if self.context:
            file = (
                [f"--kubeconfig={os.path.expanduser(self.kubeconfig)}"] if self.kubeconfig else []
            )
            return [*argv, *file, f"--context={self.context}"]
        if not has_service_account():  # kubectl would try localhost:8080
            raise AuthError(
                "in_cluster is set, but no service account is mounted here; run the workers in a"
                " pod with automountServiceAccountToken: true"
            )
        return [*argv, f"--kubeconfig={os.devnull}"]

    def call(
        self, verb: str, path: str, timeout_s: float, body: Mapping[str, Any] | None = None
    ) -> Json:
        """Send one request. `verb` is get, create or delete."""
        # With --request-timeout, kubectl would ignore the service account.
        argv = [*self.argv(), verb, f"--raw={path}", *(["--filename=-"] if body else [])]
        try:
            done = subprocess.run(
                argv,
                input=json.dumps(body).encode() if body else b"",
                capture_output=True,
                timeout=timeout_s,
                env={**os.environ, "KUBERC": "off"},  # the user's own defaults for flags
                start_new_session=True,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ProviderError(f"the cluster did not answer within {timeout_s:g} s") from None
        except OSError as error:
            raise AuthError(f"cannot run {argv[0]}: {error.strerror}") from None
        if done.returncode:
            raise _error(_LOG_LINE.sub("", done.stderr.decode(errors="replace")))
        try:
            reply = json.loads(done.stdout)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise ProviderError("the cluster's answer is not a Kubernetes object")
        return reply


def _error(said: str) -> ProviderError:
    if found := _SERVER_ERROR.search(said):
        return ApiError(found[1] or "", found[2])
    if found := _INVALID.search(said):
        return ApiError("Invalid", found[0])
    if found := _UNREADABLE_CONFIG.search(said):  # the rest may quote the file
        return AuthError(f"{found[0]}; `kubectl config view` says why")
    words = f"kubectl: {plain(said).removeprefix('error: ')[:_LONGEST_MESSAGE] or 'it was killed'}"
    return AuthError(words) if _NO_LOGIN.search(said) else ProviderError(words)

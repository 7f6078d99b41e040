"""Where a pool's credentials are. Only kubectl uses them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from gpusched.providers.kubernetes import KubernetesPool

SERVICE_ACCOUNT_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


def has_service_account() -> bool:
    variables = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")
    return all(map(os.environ.get, variables)) and os.path.isfile(SERVICE_ACCOUNT_TOKEN)


def credential_files(pool: KubernetesPool) -> Iterator[str]:
    """The kubeconfig files, and the keys and tokens that they refer to."""
    if pool.in_cluster:
        yield SERVICE_ACCOUNT_TOKEN
        return
    default = os.environ.get("KUBECONFIG") or "~/.kube/config"
    for name in [pool.kubeconfig] if pool.kubeconfig else default.split(os.pathsep):
        yield name
        path = Path(os.path.expanduser(name))
        # kubectl reports a file that is missing or malformed.
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            for entry in yaml.safe_load(path.read_bytes())["users"]:
                user = entry["user"] or {}
                keys = ("client-key", "tokenFile")
                yield from (str(path.parent / user[key]) for key in keys if key in user)

"""How AWS's requests are signed and flattened, and how EC2 writes its replies."""

import hashlib
import hmac
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from flask import request

Json = dict[str, Any]
_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\d+/([^/]+)/([^/]+)/aws4_request),"
    r" ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


class Signer(NamedTuple):
    key: str = ""
    region: str = ""
    service: str = ""


def secret_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40]


def signer() -> Signer:
    """Who signed the current request, and for where. Empty if the signature is wrong."""
    if not (found := _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))):
        return Signer()
    key, scope, region, service, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers.get(name)}\n" for name in names.split(";"))
    body = hashlib.sha256(request.get_data()).hexdigest()
    digest = hashlib.sha256(f"POST\n/\n\n{headers}\n{names}\n{body}".encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{request.headers.get('X-Amz-Date')}\n{scope}\n{digest}"
    proof = f"AWS4{secret_of(key)}".encode()
    for part in (*scope.split("/"), text):
        proof = hmac.digest(proof, part.encode(), "sha256")
    return Signer(key, region, service) if proof.hex() == signature else Signer()


def is_json() -> bool:
    """The price list and SSM speak JSON, and EC2 does not."""
    return "X-Amz-Target" in request.headers


def parameters() -> Json:
    """The current request's, with "Action". `Filter.1.Name=x` is {"Filter": [{"Name": "x"}]}."""
    if is_json():
        action = request.headers["X-Amz-Target"].rpartition(".")[2]
        return {**(request.get_json(force=True, silent=True) or {}), "Action": action}
    tree: Json = {}
    for name, value in parse_qsl(request.get_data(as_text=True), keep_blank_values=True):
        *path, last = name.split(".")
        branch = tree
        for part in path:
            branch = branch.setdefault(part, {})
        branch[last] = value
    return dict(_with_lists(tree))


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    branches = {name: _with_lists(each) for name, each in tree.items()}
    return list(branches.values()) if "1" in branches else branches


def xml(name: str, data: Any) -> str:
    """A list's entries are `item`s, and a field that is None is left out."""
    if isinstance(data, dict):
        inside = "".join(xml(field, each) for field, each in data.items() if each is not None)
    elif isinstance(data, list):
        inside = "".join(xml("item", each) for each in data)
    else:
        inside = escape(str(data).lower() if isinstance(data, bool) else str(data))
    return f"<{name}>{inside}</{name}>"

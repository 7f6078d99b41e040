"""Replays a transcript of `gpusched doctor --rent` to a real adapter, over loopback."""

from contextlib import contextmanager
from json import dumps
from threading import Thread

from werkzeug import Request, Response
from werkzeug.serving import make_server

from gpusched.providers import registry
from gpusched.providers.aws.api import service_model
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.providers.recording import Exchange
from gpusched.providers.redaction import OUR_PUBLIC_KEY, redact
from gpusched.sandbox.aws_protocol import xml
from gpusched.settings import load_settings


class Replay:
    """Answers a request with the next recorded reply to a like one, and then repeats the last."""

    def __init__(self, calls):
        self.calls, self.served = calls, set()

    def __call__(self, environ, start_response):
        return self.answer(Request(environ))(environ, start_response)

    def answer(self, request):
        asked = redact(self.heard(request), OUR_PUBLIC_KEY)
        # Times and labels differ from run to run, so a call need not match in full.
        alike = self.alike(asked, "method", "path", "query", "sent") or self.alike(
            asked, "method", "path"
        )
        if not alike:
            return Response(f"the transcript has no {request.method} {request.path}", 501)
        number = next((n for n in alike if n not in self.served), alike[-1])
        self.served.add(number)
        call = self.calls[number]
        if call["status"] is None:
            return Response("no reply was recorded", 504)
        text = self.written(call) if "json" in call else call["text"]
        return Response(text, call["status"], call["headers"])

    def heard(self, request):
        body = request.get_json(force=True, silent=True)
        return Exchange("", request.method, request.path, request.args, body, {}, None)

    def written(self, call):
        return dumps(call["json"])

    def alike(self, asked, *fields):
        return [n for n, call in enumerate(self.calls) if all(call[f] == asked[f] for f in fields)]


class AwsReplay(Replay):
    """AWS's calls are recorded as botocore sees them, so its model turns them back."""

    def heard(self, request):
        region = request.headers["Authorization"].split("/")[2]
        action = request.form.get("Action") or request.headers["X-Amz-Target"].partition(".")[2]
        ids = request.form.getlist("InstanceId.1")
        body = {"InstanceIds": ids} if ids else request.get_json(force=True, silent=True)
        return Exchange("", "POST", f"/{region}/{action}", None, body, {}, None)

    def alike(self, asked, *fields):
        def is_by_id(call):
            return "InstanceIds" in (call["sent"] or {})

        found = super().alike(asked, *fields)
        return [n for n in found if is_by_id(self.calls[n]) == is_by_id(asked)]

    def written(self, call):
        action, reply = call["path"].rpartition("/")[2], call["json"]
        if action == "GetProducts":
            return dumps(reply | {"PriceList": list(map(dumps, reply["PriceList"]))})
        if action == "GetParameter":
            return dumps(reply)
        if "Error" in reply:
            return xml("Response", {"Errors": reply})
        shape = service_model("ec2").operation_model(action).output_shape
        return xml(f"{action}Response", _with_wire_names(reply, shape))


def _with_wire_names(data, shape):
    if shape.name == "TagList":
        return [{"key": key, "value": value} for key, value in data.items()]
    if shape.type_name == "list":
        return [_with_wire_names(each, shape.member) for each in data]
    if shape.type_name != "structure":
        return data
    members = ((shape.members[name], each) for name, each in data.items())
    return {
        member.serialization["name"]: _with_wire_names(each, member) for member, each in members
    }


@contextmanager
def replayed(part, **settings):
    """The adapter for one entry of a transcript's `markets`. Buy with OUR_PUBLIC_KEY."""
    replay = AwsReplay if part["provider"] == "aws" else Replay
    server = make_server("127.0.0.1", 0, replay(part["calls"]))
    thread = Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    name, url = part["provider"], f"http://127.0.0.1:{server.port}"
    if name == "gcp":
        paths = (call["path"].split("/") for call in part["calls"])
        zones = [path[-2] for path in paths if path[-1] == "machineTypes"]
        account = {"gcp_project": "redacted", "gcp_access_token": "replay", "gcp_zones": zones}
        account["gcp_billing_url"] = url
    elif name == "aws":
        paths = (call["path"].split("/") for call in part["calls"])
        account = {"aws_regions": [path[1] for path in paths if path[2] == "DescribeImages"]}
        account |= {"aws_access_key_id": "replay", "aws_secret_access_key": "replay"}
    else:
        account = {f"{name}_api_key": "replay"}
    try:
        chosen = load_settings(**{f"{name}_url": url} | account | settings)
        yield registry.open_provider(name, chosen, NoRateLimiter())
    finally:
        server.shutdown()
        thread.join()

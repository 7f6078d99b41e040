"""Replays a transcript of `gpusched doctor --rent` to a real adapter, over loopback."""

from contextlib import contextmanager
from json import dumps
from threading import Thread

from werkzeug import Request, Response
from werkzeug.serving import make_server

from gpusched.providers import registry
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.providers.recording import Exchange
from gpusched.providers.redaction import OUR_PUBLIC_KEY, redact
from gpusched.settings import load_settings


class Replay:
    """Answers a request with the next recorded reply to a like one, and then repeats the last."""

    def __init__(self, calls):
        self.calls, self.served = calls, set()

    def __call__(self, environ, start_response):
        return self.answer(Request(environ))(environ, start_response)

    def answer(self, request):
        body = request.get_json(force=True, silent=True)
        exchange = Exchange("", request.method, request.path, request.args, body, {}, None)
        asked = redact(exchange, OUR_PUBLIC_KEY)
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
        text = dumps(call["json"]) if "json" in call else call["text"]
        return Response(text, call["status"], call["headers"])

    def alike(self, asked, *fields):
        return [n for n, call in enumerate(self.calls) if all(call[f] == asked[f] for f in fields)]


@contextmanager
def replayed(part, **settings):
    """The adapter for one entry of a transcript's `markets`. Buy with OUR_PUBLIC_KEY."""
    server = make_server("127.0.0.1", 0, Replay(part["calls"]))
    thread = Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    name, url = part["provider"], f"http://127.0.0.1:{server.port}"
    if name == "gcp":
        paths = (call["path"].split("/") for call in part["calls"])
        zones = [path[-2] for path in paths if path[-1] == "machineTypes"]
        account = {"gcp_project": "redacted", "gcp_access_token": "replay", "gcp_zones": zones}
        account["gcp_billing_url"] = url
    else:
        account = {f"{name}_api_key": "replay"}
    try:
        chosen = load_settings(**{f"{name}_url": url} | account | settings)
        yield registry.open_provider(name, chosen, NoRateLimiter())
    finally:
        server.shutdown()
        thread.join()

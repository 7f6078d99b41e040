"""The HTTP side that all markets share: keys, rate limits, injected faults and the call log."""

import contextlib
import socket
import time
from typing import Any

from flask import Flask, Response, make_response, request
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from gpusched.sandbox.faults import Fault
from gpusched.sandbox.records import Account, Call
from gpusched.sandbox.wire import Caller, Reply, Route, Wire

MAX_REQUEST_BYTES = 1 << 20
WEB_PAGE = "<!DOCTYPE html><html><body><h1>Down for maintenance</h1></body></html>"


class _Silent(WSGIRequestHandler):
    disable_nagle_algorithm = True

    def log(self, type: str, message: str, *args: Any) -> None:
        pass


def http_server(listener: socket.socket, wires: list[Wire]) -> BaseWSGIServer:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    for wire in wires:
        gate = _Gate(wire)
        for route in wire.routes():
            app.add_url_rule(
                route.path,
                f"{wire.market.name} {route.method} {route.path}",
                lambda _gate=gate, _route=route, **arguments: _gate.serve(_route, arguments),
                methods=[route.method],
            )  # where the rule ends with a slash, Flask answers 308 to the path without it
    host, port = listener.getsockname()
    return make_server(
        host, port, app, threaded=True, request_handler=_Silent, fd=listener.fileno()
    )


class _Gate:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.market = wire.market
        self._last_call: dict[tuple[Account, str], float] = {}

    def serve(self, route: Route, arguments: dict[str, Any]) -> Response:
        body = self.wire.body()
        route = self.wire.resolve(route, body)
        call = Call(
            self.market.name,
            route.operation,
            time.time(),
            request.method,
            request.path,
            request.args.to_dict(),
            body,
        )
        self.market.ledger.all_calls.append(call)
        response = make_response(self._answer(route, arguments, call))
        if call.fault != "lost":
            call.status = response.status_code
        if self.market.quota:
            response.headers.update(self.market.quota.headers(time.time()))
        return response

    def _answer(self, route: Route, arguments: dict[str, Any], call: Call) -> Reply:
        with self.market.lock:
            caller = self._identify(route, call.body)
            if caller is None:
                return self.wire.error(401, "invalid key")
            if wait_s := self._too_soon(route, caller.account, call.at):
                call.too_fast = True
                return self._slow_down(wait_s)
            fault = next((f for f in self.market.faults if f.claim(route.operation)), None)
        if fault and not fault.after and (unusable := self._strike(fault, call)):
            return unusable
        with self.market.lock:
            self.market.tick()
            try:
                reply = route.handler(caller, **arguments)
            except (KeyError, TypeError, ValueError, ArithmeticError) as error:
                reply = self.wire.bad_request(error)
        if fault and fault.after and (unusable := self._strike(fault, call)):
            return unusable
        return reply

    def _identify(self, route: Route, body: Any) -> Caller | None:
        key = self.wire.key()
        if account := self.market.accounts.get(key):
            return Caller(account, None, body)
        rental = self.market.rentals_by_key.get(key)
        if rental and route.rental_key and rental.state != "ended":
            return Caller(rental.account, rental, body)
        return Caller(self.market.account, None, body) if route.public and not key else None

    def _too_soon(self, route: Route, account: Account, at: float) -> float:
        scale = self.market.rate_scale
        waits = [
            self._last_call.get((account, bucket), 0) + gap_s * scale - at
            for bucket, gap_s in route.gaps.items()
        ]
        if scale and (wait_s := max(waits, default=0)) > 0:
            return wait_s
        if self.market.quota and (wait_s := self.market.quota.spend(at)):
            return wait_s
        self._last_call |= {(account, bucket): at for bucket in route.gaps}
        return 0

    def _slow_down(self, wait_s: float) -> Response:
        response = make_response(self.wire.error(429, "too many requests"))
        response.headers["Retry-After"] = f"{wait_s:.3f}"
        return response

    def _strike(self, fault: Fault, call: Call) -> Reply | None:
        call.fault = fault.kind
        with self.market.lock:
            fault.hits += 1
        match fault.kind:
            case "429":
                return self._slow_down(fault.seconds)
            case "500":
                return self.wire.error(500, "internal error")
            case "html":
                return WEB_PAGE, 200
            case "lost":
                with contextlib.suppress(OSError):
                    request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
                return "", 500
            case "delay" | "hold":
                fault.stall()
                return None

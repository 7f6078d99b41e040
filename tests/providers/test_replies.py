"""Replies that would hold a worker or fill its memory, to every adapter."""

import gzip
import socket
import threading
from contextlib import contextmanager, suppress
from itertools import chain, repeat

import pytest

from gpusched.providers import recording, registry
from gpusched.providers.base import Declined, ProviderError
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.settings import MARKETS, Settings

OK = b"HTTP/1.1 200 OK\r\n"


def whole(body, status=OK, headers=b""):
    return [status + headers + b"Content-Length: %d\r\n\r\n" % len(body) + body]


def bomb(status):
    megabyte = gzip.compress(b" " * 2**20)
    return whole(megabyte * 600, status, b"Content-Encoding: gzip\r\nLocation: /x\r\n")


@contextmanager
def sending(pieces):
    """A server for one call, which pauses after each piece for less than the timeout."""
    over = threading.Event()

    def serve(listener):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            for piece in pieces:
                connection.sendall(piece)
                if over.wait(0.02):
                    return
            over.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, args=[listener], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            over.set()


def adapter(market, url, timeout_s):
    fields = {"gcp_project": "project", "gcp_access_token": "k3y", "gcp_billing_url": url}
    fields |= {
        "aws_regions": "us-east-1",
        "aws_access_key_id": "id",
        "aws_secret_access_key": "k3y",
    }
    fields |= {f"{name}_url": url for name in MARKETS} | {f"{market}_api_key": "k3y"}
    settings = Settings(_env_file=None, provider_timeout=timeout_s, **fields)
    return registry.open_provider(market, settings, NoRateLimiter())


def failure_of(market, pieces, timeout_s=60):
    with sending(pieces) as url, pytest.raises(ProviderError) as failure:
        adapter(market, url, timeout_s).machines()
    assert not isinstance(failure.value, Declined)  # the call may have taken effect
    return str(failure.value)


@pytest.mark.parametrize("market", MARKETS)
@pytest.mark.parametrize(
    "start", [OK + b"X-Slow: ", OK + b"Content-Length: 99999999\r\n\r\n"], ids=["head", "body"]
)
def test_a_reply_that_drips_for_ever_ends_at_the_timeout(market, start):
    dripping = chain([start], repeat(b" "))
    assert failure_of(market, dripping, 0.15) == f"{market} did not answer (Timeout after 0.15 s)"


@pytest.mark.parametrize("market", MARKETS)
def test_a_reply_that_nests_or_inflates_is_refused(market):
    words = "unreadable" if market == "aws" else "nested too deeply"  # it expects XML
    assert words in failure_of(market, whole(b"[" * 100_000))
    assert "more than 32 MB" in failure_of(market, bomb(OK))


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (whole(b"[" * 200 + b"]" * 200), "nested too deeply"),
        (whole(b"[" + b"{}," * 2_000_000 + b"{}]"), "more than 2,000,000 values"),
        (whole(b'{"instances": [{"id": 1e999999999}]}'), "out of range"),
        (whole(b'{"instances": [{"id": 1e9999999999999999999999}]}'), "out of range"),
        (bomb(b"HTTP/1.1 308 Moved\r\n"), "more than 32 MB"),
        (whole(b"{}", b"HTTP/1.1 308 Moved\r\n", b"Location: /elsewhere\r\n"), "HTTP 308"),
    ],
    ids=["200 levels", "many values", "exponent", "huge exponent", "large redirect", "redirect"],
)
def test_other_replies_that_are_too_much(pieces, words):
    assert words in failure_of("vast", pieces)


def test_a_listener_hears_answered_and_unanswered_calls():
    heard = []
    with recording.listening(heard.append):
        failure_of("vast", whole(b"oops", b"HTTP/1.1 500 Error\r\n"))
        failure_of("vast", [], 0.05)
    assert [each.path for each in heard] == ["/api/v1/instances/"] * 2
    assert (heard[0].response.text, heard[1].response) == ("oops", None)

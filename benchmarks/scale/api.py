"""Load one server over HTTP: many submissions at once, then `status` beside many followed logs."""

import base64
import json
import math
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from statistics import median

import psutil
from sqlalchemy import bindparam, text

from benchmarks import dashboard
from benchmarks.scale.rig import RENTAL, Figure, cpu_s, exactly, installation, timed, under
from gpusched import protocol
from gpusched.cli.jobs import JSON_ROWS, TABLE_ROWS
from tests.support.team import Server

SIZES = {"clients": 20, "submissions": 4000, "followers": 100, "seconds": 40}
SUBMISSIONS_PER_S = 200
LINE = b"step 000001 loss=0.123456\n"


class Link:
    """A bare client, since real ones would use their own computers and not the server's cores."""

    def __init__(self, user):
        self._http = HTTPConnection("127.0.0.1", user.server.port, timeout=120)
        self._headers = {"Authorization": f"Bearer {user.token}"}

    def call(self, route, body=None):
        return json.loads(self.open(route, body).read())

    def open(self, route, body=None):
        key = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(16)}
        method, data, headers = (
            ("POST", json.dumps(body).encode(), key) if body else ("GET", None, {})
        )
        self._http.request(method, protocol.PREFIX + route, data, self._headers | headers)
        reply = self._http.getresponse()
        assert reply.status == 200, reply.read()
        return reply


def run(clients, submissions, followers, seconds):
    if submissions:
        with installation() as rig, Server(rig.stack) as server:
            yield from _submit(rig, server, clients, submissions)
    if followers:
        with installation() as rig, Server(rig.stack) as server:
            yield from _follow(rig, server, followers, seconds)


def _submit(rig, server, clients, submissions):
    rig.market.add("0.90")  # too dear, so that the jobs wait
    rig.start()
    links = [Link(server.user(f"user{n}")) for n in range(clients)]

    def add(link, count):
        for n in range(count):
            link.call("/jobs", {"job": {"command": f"python train.py --seed {n}", **RENTAL}})

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(add, links, [1] * clients))  # the server loads its code
        each, used_s = submissions // clients, cpu_s(process := psutil.Process(server.process.pid))
        per_s = each * clients / timed(lambda: list(threads.map(add, links, [each] * clients)))
    name, target = f"submissions from {clients} clients", f"at least {SUBMISSIONS_PER_S}"
    yield Figure(name, f"{per_s:.0f} a second", target, per_s >= SUBMISSIONS_PER_S)
    yield Figure("server CPU for each", f"{1000 * (cpu_s(process) - used_s) / submissions:.1f} ms")
    yield exactly("jobs stored", rig.one("SELECT count(*) FROM jobs"), (each + 1) * clients)


def _write_logs(rig, job_ids, seconds):
    """Each log gets a line a second, stored as a worker stores it."""
    began, grow = time.time(), text("UPDATE allocations SET log_offset = :at WHERE id IN :ids")
    grow = grow.bindparams(bindparam("ids", expanding=True))
    for second in range(seconds):
        for tenth in range(10):
            time.sleep(max(began + second + tenth / 10 - time.time(), 0))
            for job_id in job_ids[tenth::10]:
                rig.runtime.artifacts.append_log(job_id, 1, second * len(LINE), LINE)
            with rig.runtime.db.write() as session:
                session.execute(grow, {"at": (second + 1) * len(LINE), "ids": job_ids[tenth::10]})


def _follow(rig, server, followers, seconds):
    member, admin = server.user("member"), server.user("admin", admin=True)
    dashboard.fill(rig.runtime)
    job_ids = [f"job-{dashboard.ENDED + n}" for n in range(followers)]
    rig.rows("UPDATE jobs SET owner = 'member' WHERE seq % 2 = 0 OR status = 'running'")
    rig.rows("VACUUM ANALYZE")
    yield Figure("jobs stored", str(rig.one("SELECT count(*) FROM jobs")))
    ready = threading.Barrier(followers + 1)

    def follow(job_id):
        link, cursor, log = Link(member), "0-0", b""
        link.call(f"/jobs/{job_id}/log?live=true")
        ready.wait()
        while len(log) < seconds * len(LINE):
            route = (
                f"/jobs/{job_id}/log/stream?seconds={protocol.LONGEST_LOG_WAIT_S}&cursor={cursor}"
            )
            for piece in map(json.loads, link.open(route)):
                cursor, log = piece["cursor"], log + base64.b64decode(piece["base64"])
                if len(log) >= seconds * len(LINE):
                    break
        return log

    asks = {
        f"status, a member's {TABLE_ROWS} jobs": (Link(member), TABLE_ROWS),
        f"status, an admin's {TABLE_ROWS} jobs": (Link(admin), TABLE_ROWS),
        f"status --json, an admin's {JSON_ROWS} jobs": (Link(admin), JSON_ROWS),
    }
    times = {name: [] for name in asks}
    with ThreadPoolExecutor(followers + 1) as threads:
        logs = threads.map(follow, job_ids)
        ready.wait()
        writing = threads.submit(_write_logs, rig, job_ids, seconds)
        while not writing.done():
            for name, (link, limit) in asks.items():
                times[name].append(1000 * timed(link.call, f"/jobs?limit={limit}"))
                time.sleep(0.1)
        writing.result()
        whole = sum(log == LINE * seconds for log in logs)
    yield exactly("followers that got every line once", whole, followers)
    for name, taken in times.items():
        p95 = sorted(taken)[math.ceil(0.95 * len(taken)) - 1]
        yield under(f"{name}, p95 of {len(taken)} (median {median(taken):.0f} ms)", p95, 300, "ms")

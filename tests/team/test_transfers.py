"""Uploads, submissions and logs over a connection that breaks, and a server that is killed."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from gpusched import protocol
from gpusched.artifacts import incoming
from gpusched.client.connection import Unavailable
from gpusched.errors import NotSignedIn
from gpusched.store import jobs
from tests.support.gateway import Gateway
from tests.support.waiting import until

MB = 1 << 20


@pytest.fixture
def watched(make_server):
    """A server, and a member whose requests pass a gateway that counts and can break them."""
    made = []

    def make(*arguments, **options):
        server = make_server(*arguments, **options)
        made.append(gateway := Gateway(server.port).__enter__())
        return (
            server,
            server.user("ada", f"http://127.0.0.1:{gateway.port}", pools="local"),
            gateway,
        )

    yield make
    for gateway in made:
        gateway.__exit__()


def stored_inputs(server, job_id):
    runtime = server.stack.client._runtime
    with runtime.db.read() as session:
        entries = runtime.artifacts.read_manifest(jobs.get(session, job_id).inputs)
    return {entry.path: b"".join(data) for entry, data in runtime.artifacts.read_tree(entries)}


def write(user, **sizes):
    files = {name: random.Random(name).randbytes(size) for name, size in sizes.items()}
    for name, data in files.items():
        (user.work / name).write_bytes(data)
    return files


def add(user):
    return user.client.add(command="true", inputs=sorted(map(str, user.work.iterdir())))


def sent_by(gateway, act):
    before = gateway.traffic.total()
    return act(), gateway.traffic.total() - before


def test_only_what_changed_is_sent_and_nobody_shares_anothers_blobs(watched):
    server, ada, gateway = watched()
    files, bucket = (
        write(ada, data=4 * MB, code=1000, empty=0),
        server.stack.client._runtime.artifacts.bucket,
    )
    assert sent_by(gateway, lambda: add(ada))[1] > 4 * MB
    incoming.delete_old(bucket, server.stack.client._runtime.now() + 2 * incoming.KEPT_S)
    assert bucket.keys(incoming.PREFIX) == []

    files |= write(ada, code=2000)
    added, sent = sent_by(gateway, lambda: add(ada))

    assert sent < 20_000 and stored_inputs(server, added["id"]) == files
    bob = server.user("bob", ada.own_env["GPUSCHED_API_URL"])
    write(bob, data=4 * MB, code=2000, empty=0)
    assert sent_by(gateway, lambda: add(bob))[1] > 4 * MB


def test_a_file_that_holds_the_token_is_not_sent(watched):
    server, ada, _ = watched()
    (ada.work / "notes").write_text(f"my token is {ada.token}")
    added = ada.client.add(command="true", inputs=[{"src": str(ada.work), "dst": "."}])
    assert "'notes' holds" in added["warnings"][0] and stored_inputs(server, added["id"]) == {}


def test_inputs_go_straight_to_the_bucket_or_else_through_the_server(watched, s3):
    server, ada, gateway = watched(s3.env, storage_url=s3.url)
    files = write(ada, data=protocol.PART_BYTES + MB, code=1000)

    added, sent = sent_by(gateway, lambda: add(ada))

    assert sent < 50_000 and stored_inputs(server, added["id"]) == files
    s3.gateway.refuse = lambda _, data: b"" if b"User-Agent: python-requests" in data else None
    files |= write(ada, more=2 * MB)
    added, sent = sent_by(gateway, lambda: add(ada))
    assert "went through the server" in added["warnings"][-1]
    assert 2 * MB < sent < 3 * MB and stored_inputs(server, added["id"]) == files


def restarting_once(server, is_the_moment):
    """For `Gateway.refuse`."""
    done = threading.Event()

    def refuse(_, data):
        if done.is_set() or not is_the_moment(data):
            return None
        done.set()
        server.kill()
        threading.Thread(target=server.start).start()
        return b""

    return refuse, done


def test_an_upload_goes_on_after_the_server_is_killed(watched, production):
    server, ada, gateway = watched(production=production)
    files, part = write(ada, data=3 * protocol.PART_BYTES), protocol.PART_BYTES
    gateway.refuse, killed = restarting_once(server, lambda _: gateway.traffic.total() > 1.5 * part)

    added, sent = sent_by(gateway, lambda: add(ada))

    assert killed.is_set() and sent < 3.6 * part  # the first part was not sent again
    assert stored_inputs(server, added["id"]) == files
    assert [job["id"] for job in ada.client.status()["jobs"]] == [added["id"]]


def test_submissions_are_added_once_whenever_the_server_is_killed(make_server, production):
    server = make_server(production=production)
    ada, stop = server.user("ada"), threading.Event()

    def submit(thread):
        ids = []
        while not stop.is_set():
            ids.append(ada.client.add(command="true", name=f"{thread}-{len(ids)}")["id"])
        return ids

    def stored():
        return server.stack.client.status(limit=0)["counts"]["pending"]

    with ThreadPoolExecutor(4) as threads:
        running = [threads.submit(submit, n) for n in range(4)]
        try:
            for _ in range(3):
                until(lambda goal=stored() + 10: stored() > goal, what=server.stack.logs)  # noqa: B008
                server.kill(), server.start()
        finally:
            stop.set()
        given = [id for each in running for id in each.result()]

    listed = ada.client.status(limit=None)["jobs"]
    assert sorted(job["id"] for job in listed) == sorted(given)
    assert len({job["name"] for job in listed}) == len(listed)


def test_a_submission_whose_reply_is_lost_is_not_added_again(make_server, monkeypatch):
    server = make_server()
    ada, replies = server.user("ada"), []
    connection = ada.client._backend._connection
    once = connection._once

    def killed_after_the_commit(*arguments):
        replies.append(reply := once(*arguments))
        if len(replies) == 1:
            server.kill(), server.start()
            raise Unavailable("the reply was lost")
        return reply

    monkeypatch.setattr(connection, "_once", killed_after_the_commit)
    added = ada.client.add(command="true {n}", sweep="n=1,2")

    assert replies[0].json()["jobs"] == added["jobs"]
    assert ada.client.status()["counts"]["pending"] == 2


def test_a_key_is_good_for_one_job_of_one_user(make_server):
    server = make_server()
    ada, bob = server.user("ada"), server.user("bob")

    def post(user, command):
        body = {"job": {"command": command}}
        return user.call("POST", "/jobs", json=body, headers={"Idempotency-Key": "1"}).json()

    assert post(ada, "a")["id"] == post(ada, "a")["id"] != post(bob, "a")["id"]
    assert post(ada, "b")["field"] == "Idempotency-Key"


def test_a_followed_log_has_every_byte_once_across_a_kill_and_ends_with_its_token(watched):
    server, ada, _ = watched(local_gpus="0 1")
    server.stack.start()
    gate = server.stack.folder / "gate"
    # The first half ends inside a character.
    wait = f"until [ -e {gate} ]; do sleep .1; done"
    job_id = ada.add(f"seq 3; printf '\\303'; {wait}; printf '\\251\\n'; seq 400000")
    follower = ada.fork("gpusched", "logs", "--follow", job_id)
    until(lambda: follower.log.read_text() == "1\n2\n3\n", what=ada.logs)

    server.kill()
    until(lambda: "goes on when it is back" in follower.log.read_text(), what=ada.logs)
    gate.touch()
    server.start()

    assert follower.wait(60) == 0
    lines = [
        line for line in follower.log.read_text().splitlines() if not line.startswith("note: ")
    ]
    assert lines == ["1", "2", "3", "é", *map(str, range(1, 400001))]
    ticking = ada.client.logs(ada.add("while :; do echo .; sleep .1; done"), follow=True)
    next(ticking)
    server.backend.revoke_token("ada", ada.token_id)
    with pytest.raises(NotSignedIn):
        list(islice(ticking, 5))  # a piece or two may have been on their way


def test_a_download_that_breaks_is_made_again_and_leaves_no_half_file(watched):
    server, ada, gateway = watched(local_gpus="0")
    server.stack.start()
    job_id = ada.ended(ada.add(f"head -c {40 * MB} /dev/zero > out", outputs="out"))["id"]
    gateway.mbps["worker"], before = 200, gateway.traffic.total()

    with ThreadPoolExecutor(1) as threads:
        fetching = threads.submit(ada.client.fetch, job_id, ada.work / "home")
        until(lambda: gateway.traffic.total() > before + MB)
        server.kill(), server.start()
        fetching.result()

    assert os.listdir(ada.work / "home") == ["out"]
    assert (ada.work / "home/out").stat().st_size == 40 * MB
    assert gateway.traffic.total() > before + 41 * MB

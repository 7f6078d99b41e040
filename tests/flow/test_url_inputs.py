"""Inputs with a URL go from their source to the machine, in the version that was submitted."""

import pytest

from tests.support.web import TOKEN, web_server


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def world(make_world, s3, web, tmp_path):
    hub = {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": TOKEN}
    world = make_world(env=s3.env | web.trust | hub, start=False)
    world.vast.add("0.30")
    world.vast.overrides["login_env"] = web.trust
    return world


def add(world, command, *inputs):
    """By the command line, since the Hub's library reads its settings when it is loaded."""
    flags = [word for url in inputs for word in ("--inputs", url)]
    return world.stack.json("add", "--command", command, "--max-price", 1, *flags)["id"]


@pytest.mark.parametrize("route", ["public", "private", "no Python"])
def test_they_are_not_copied_and_no_key_goes_with_them(world, s3, web, route):
    s3.put("set/deep/a", b"s3\n")
    web.files["b.txt"] = b"https\n"
    web.commit({"train/c.txt": b"hf\n", "train/d.bin": b"large\n", "test/e": b""})
    web.is_private = route == "private"
    next(iter(world.vast.hosts.values())).image_env_lost = route == "no Python"
    command = f"cat set/deep/a b.txt train/*; ls; grep -srlF {TOKEN} ~/.gpusched/*/agent; :"
    urls = [f"{s3.url}/set", f"{web.url}/files/b.txt?key=1", "hf://datasets/lab/set/train"]

    job_id = add(world, command, *urls)

    assert [path.name for path in world.stack.home.glob("artifacts/inputs/*/*")] == ["manifest"]
    web.commit({"train/c.txt": b"a later commit\n"})
    world.stack.start()
    job = world.ends(job_id, "completed", "completed")
    assert world.stack.log(job_id) == "s3\nhttps\nhf\nlarge\nb.txt\nset\ntrain\n"
    by_machine = sum(is_agent for _, is_agent in web.downloads)
    assert by_machine == {"public": 3, "private": 2, "no Python": 0}[route]
    assert bool(s3.gateway.traffic["machine"]) == (route != "no Python")
    assert any(event["kind"] == "relayed" for event in job["events"]) == (route != "public")


@pytest.mark.parametrize("when", ["while it waits", "while its machine boots"])
def test_a_changed_source_fails_the_job_clearly(world, s3, web, when):
    url = s3.put("a", b"one")
    web.files["b"] = b"one"
    jobs = [add(world, world.begin, each) for each in (url, f"{web.url}/files/b")]
    world.vast.add("0.30")
    held = world.vast.fail("create", "hold", times=None)
    if when == "while its machine boots":
        world.stack.start({"GPUSCHED_PROVIDER_TIMEOUT": "60"})
        world.stack.until(jobs[0], lambda _: held.hits == 2)

    s3.put("a", b"two")
    web.files["b"] = b"two"
    held.clear()
    if when == "while it waits":
        world.stack.start()

    for job_id in jobs:
        reason = world.ends(job_id, "failed", "invalid")["reason"]
        assert "has changed or was deleted since the job was added" in reason
    assert (len(world.ledger.rentals()), world.starts()) == (0 if "waits" in when else 2, [])


def test_a_source_that_is_not_there_is_refused_at_once(world, web):
    done = world.stack.cli(
        "add", "--command", ":", "--inputs", f"{web.url}/files/x?key=abc", code=2
    )

    assert "does not exist" in done.stderr and "abc" not in done.stderr

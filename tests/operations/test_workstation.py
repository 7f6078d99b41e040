"""A workstation that joins a team's installation to run jobs on its own GPUs."""

import sys

from tests.operations.support import worker_pids
from tests.support.waiting import until

ON_ANOTHER_HOST = """if True:
    import runpy, socket
    socket.gethostname = lambda: "server"
    runpy.run_module("workers", run_name="__main__")
"""


def test_its_worker_serves_the_team_only_once_the_teams_own_have_gone(markets, vast, make_stack):
    timers = {"unreachable_timeout": 4, "lease": 2, "provider_timeout": 1}
    team = make_stack(markets.env("vast"), True, **timers)
    shared = {name: team.env[f"GPUSCHED_{name.upper()}"] for name in ("database_url", "broker_url")}
    desk = make_stack(
        local_gpus="0",
        storage_url=team.home / "artifacts",
        **shared | timers,
    )
    team.client.migrate()
    server, beat = team.spawn(sys.executable, "-c", ON_ANOTHER_HOST, "worker"), team.beat()
    assert team.ended(team.add(max_price=0.35))["status"] == "completed"

    def queues_at_the_desk():
        answers = team.client._runtime.celery.control.inspect().active_queues() or {}
        at_desk = [each for name, each in answers.items() if not name.endswith("@server")]
        return [queue["name"] for queues in at_desk for queue in queues]

    with desk.client.workers():
        assert desk.ended(desk.add(providers=["local"]))["status"] == "completed"
        (queue,) = until(queues_at_the_desk, what=desk.logs)
        assert queue.startswith("gpusched.host.")

        server.kill(), beat.kill()
        before = worker_pids(desk)
        assert desk.ended(desk.add(providers=["local"]))["status"] == "completed"
        assert worker_pids(desk) - before, desk.logs()

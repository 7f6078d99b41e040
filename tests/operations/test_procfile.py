"""The Procfile under plain `honcho start`, on an empty PostgreSQL and a Redis with a password."""

from redis import Redis

from tests.operations.flower import check_flower
from tests.operations.support import ROOT, get, worker_pids
from tests.support.servers import free_port
from tests.support.waiting import until

PASSWORD = "password-of-the-broker"


def test_honcho_migrates_and_two_workers_run_a_job(markets, vast, make_stack, postgres, redis):
    with Redis.from_url(redis.url) as broker:
        broker.config_set("requirepass", PASSWORD)
    database_url, broker_url = postgres.new_database(), redis.url.replace("//", f"//:{PASSWORD}@")
    stack = make_stack(markets.env("vast"), database_url=database_url, broker_url=broker_url)
    flower_port, web_port = free_port(), free_port()
    platform = {
        "DATABASE_URL": database_url.replace("postgresql:", "postgres:"),
        "REDIS_URL": broker_url,
        "GPUSCHED_DATABASE_URL": "",
        "GPUSCHED_BROKER_URL": "",
        "FLOWER_PORT": str(flower_port),
        "PORT": str(web_port - 400),  # honcho adds 100 for each line
    }
    honcho = stack.spawn(
        "honcho", "start", "--env=/dev/null", "--concurrency=worker=2", cwd=ROOT, env=platform
    )

    until(lambda: get(stack, web_port, "/healthz").ok, what=stack.logs)
    until(lambda: len(worker_pids(stack)) == 2, what=stack.logs)
    check_flower(stack, flower_port, [PASSWORD, vast.account.key, database_url.partition(":")[2]])

    assert 'gpusched_jobs{status="completed"} 1.0' in get(stack, web_port, "/metrics").text
    assert not markets.ledger.live()
    honcho.terminate()
    honcho.wait(60)
    until(lambda: not stack.running(), what=lambda: [each.cmdline() for each in stack.running()])

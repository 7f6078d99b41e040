"""What Flower must show and must hide, checked in Chromium on whichever broker the stack has."""

from tests.operations.support import get
from tests.support.browser import chromium
from tests.support.waiting import until

ORDER_STEPS = ("launch_job", "await_ready", "probe_network", "monitor_order", "settle_cost")
HIDDEN_VALUE = "value-of-a-jobs-env"


def check_flower(stack, port, keys):
    """Runs a job as a producer with only the broker would, with its own task-sent events on."""
    get(stack, port)
    with chromium() as browser:
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}")

        def tasks(search):
            """The rows that a search finds, and all that the server sent for them."""
            if "/tasks" not in page.url or page.input_value("input[type=search]") == search:
                page.goto("/tasks")
            with page.expect_response(lambda r: search in (r.request.post_data or r.url)) as reply:
                page.fill("input[type=search]", search)
                page.keyboard.press("Enter")
            total = len(reply.value.json()["data"])
            rows = page.locator("tbody tr:has(a)")
            until(lambda: rows.count() == total)
            return rows.all_inner_texts(), reply.value.text()

        until(lambda: any("'provider': 'vast'" in row for row in tasks("scan_market")[0]))

        # No worker takes this one, so Flower has only the producer's word of it.
        producer = stack.client._runtime.celery
        fields = {"command": "true", "max_price": 0.35, "env": {"TOKEN": HIDDEN_VALUE}}
        unheard = producer.send_task("gpusched.launch", kwargs=fields, queue="unserved").id
        job_id = producer.send_task("gpusched.launch", kwargs=fields, queue="gpusched").id
        until(lambda: stack.client.status()["jobs"], what=stack.logs)
        assert stack.ended(job_id)["status"] == "completed"

        for step in ORDER_STEPS:
            until(lambda s=step: any(job_id in row for row in tasks(s)[0]), what=step)
        until(lambda: any("closed (completed)" in row for row in tasks("settle_cost")[0]))
        assert len(tasks("gpusched.reconcile")[0]) < 12
        seen = [tasks("gpusched.launch")[1]]
        for task_id in (job_id, unheard):
            assert page.goto(f"/task/{task_id}").ok
            seen.append(page.content())

        page.goto("/workers")
        page.click("tbody a")
        until(lambda: page.reload().ok and "control_exchange" in page.content(), what="its config")
        seen.append(page.content())

    for secret in (HIDDEN_VALUE, *keys):
        assert not [text for text in seen if secret in text]

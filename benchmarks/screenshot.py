"""Runs the Hugging Face example on the sandbox, and saves its page for the README.

python -m benchmarks.screenshot PYTHON, where PYTHON is as for benchmarks.frameworks.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.frameworks import PATIENCE_S, TIMERS, Run, image_env
from gpusched.sandbox import Sandbox
from gpusched.sandbox.image import Image
from tests.support.browser import chromium
from tests.support.stack import Stack
from tests.support.waiting import until

PICTURE = Path(__file__).parents[1] / "docs/images/loss.png"


def main(python):
    image = Image(python, image_env(python))
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(Path(folder, "market"), ["vast"], image=image) as sandbox,
        Stack(Path(folder), sandbox.env("vast"), **TIMERS) as stack,
    ):
        run = Run(sandbox, stack, "job.toml", "train.py")
        web = stack.spawn("gpusched", "web", "--port=0")
        run.preempt(run.wait_for_a_save_on(attempt=1))
        job = stack.ended(run.id, PATIENCE_S)
        (curve,) = stack.client.curves(run.id)["curves"]
        print(job["status"], [order["end_reason"] for order in job["orders"]], curve["points"])
        (url,) = until(lambda: re.findall(r"http://\S+", web.log.read_text()))
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1100, "height": 540})
            page.goto(f"{url}/jobs/{run.id}")
            page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))

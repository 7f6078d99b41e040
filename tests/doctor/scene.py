import json
from contextlib import contextmanager
from pathlib import Path

from gpusched.sandbox import Sandbox
from tests.support.stack import Stack

# Scanning every market twice a second would only keep the workers from the rentals.
CALM = {"max_concurrent_jobs": 6, "scan_interval": 60, "poll_interval": 1}


class Scene:
    """An installation whose markets each sell a cheap machine and a dear one."""

    def __init__(self, sandbox, stack):
        self.sandbox, self.stack, self.ledger = sandbox, stack, sandbox.ledger
        self.market = sandbox.market

    def stock(self, name, **cheap):
        self.market(name).add("0.40", gpu="A100" if name == "gcp" else "RTX 5090", **cheap)
        return self.market(name).add("0.30", "0.10", **cheap)

    def doctor(self, *arguments, code):
        self.found = self.stack.json("doctor", *arguments, code=code)
        self.text = Path(self.found["transcript"]).read_text()
        self.transcripts = {part["provider"]: part for part in json.loads(self.text)["markets"]}

    def rent(self, *arguments, code):
        self.doctor("--rent", "--yes", *arguments, code=code)

    def checks(self, name):
        (market,) = (each for each in self.found["markets"] if each["provider"] == name)
        return {check["name"]: check for check in market["checks"]}

    def results(self, name):
        return {check: found["result"] for check, found in self.checks(name).items()}


@contextmanager
def scene_in(folder, *names, **settings):
    settings = CALM | settings
    with (
        Sandbox(folder / "markets") as sandbox,
        Stack(folder, sandbox.env(*names), **settings) as stack,
    ):
        yield Scene(sandbox, stack)

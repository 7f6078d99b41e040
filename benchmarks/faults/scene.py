"""The campaign's timers, the markets' stock, and the jobs."""

from dataclasses import dataclass
from decimal import Decimal
from shlex import quote

from gpusched.sandbox.vast import search_quota
from gpusched.settings import MARKETS

MAX_PRICE = Decimal(30)  # a second costs about 7,000 micro-dollars, so rounding cannot matter
RATE_LIMIT_SCALE = 0.02
FAILING_CODE = 3
WITH_NETWORKS = ("gcp", "aws")


@dataclass(frozen=True)
class Plan:
    stack: str
    seed: int
    jobs: int
    faults: int
    at_once: int
    poll_s: float
    job_s: float  # the mean; each job is within a quarter of it
    kinds: tuple[str, ...] = ()  # of faults; none is all
    broken_guard: str | None = None
    bucket: bool = False
    outages: int = 0
    two_nodes: float = 0  # the share of the jobs

    @property
    def dead_man_grace_s(self):
        """Longer than several freezes in a row, which on SQLite stop every worker."""
        return 10 * self.lease_s if self.outages else 900

    @property
    def outage_s(self):
        """Long enough for every running command to end, and its machine to give up waiting."""
        return 1.25 * self.job_s + self.dead_man_grace_s + self.lease_s

    @property
    def lease_s(self):
        return 3 * self.poll_s

    @property
    def grace_s(self):
        return 2 * self.poll_s

    @property
    def written_off_s(self):
        """By now another worker has taken a silent one's order over, and given its create up."""
        return self.lease_s + self.grace_s + 4 * self.poll_s

    @property
    def longest_alone_s(self):
        """Without its partner: the other's boot timeout, a last fetch, and two frozen workers."""
        return 7 * self.lease_s + 2 * self.written_off_s

    def settings(self):
        return {
            "poll_interval": self.poll_s,
            "scan_interval": 2 * self.poll_s,
            "lease": self.lease_s,
            "listing_grace": self.grace_s,
            "provider_timeout": self.lease_s,
            "unreachable_timeout": self.lease_s,
            "boot_timeout": 5 * self.lease_s,
            "output_grace": 5 * self.lease_s,
            "last_fetch": 2 * self.lease_s,
            "dead_man_grace": self.dead_man_grace_s,
            "cooldown": self.poll_s,
            "rate_limit_scale": RATE_LIMIT_SCALE,
            "max_concurrent_jobs": self.at_once,
            "max_losses": 20,
        }


def stock(sandbox, plan):
    """Returns a stranger's machine on each market, in our account, which must be left alone."""
    strangers = []
    for market in sandbox.markets:
        market.rate_scale = RATE_LIMIT_SCALE
        if market.name == "vast":  # the workers spend its daily quota faster by the same scale
            quota = search_quota(market.account)
            quota.rows = int(quota.rows / RATE_LIMIT_SCALE)
        if market.rules.bids:
            for index in range(plan.at_once // 2 + 2):
                market.add(25 + index % 3, spot=21, boot_s=index % 3 / 2)
            market.add(spot=26)  # with no on-demand price, only the limit caps its bid
        else:
            spot = None if market.name == "runpod" else 21
            for boot_s in (0.2, 1):
                market.add(26, spot=spot, stock=plan.at_once, boot_s=boot_s)
        spot = 21 if market.rules.bids else None
        for _ in range(4 if market.rules.bids else 1):
            market.add(
                28,
                spot=spot,
                gpu_count=2,
                stock=1 if market.rules.bids else plan.at_once,
                boot_s=0.5,
            )
        # The jobs prefer this card. Where there are fees or a disk, only they pass the limit.
        bait = MAX_PRICE + Decimal("0.01" if market.name == "shadeform" else "-0.001")
        market.add(bait, gpu="A100", vram_gb=40, stock=1 if market.rules.bids else plan.at_once)
        host = market.add(1, gpu="T4", vram_gb=16)
        strangers.append(market.rent(market.account, host, label="gs-stranger-1", image="theirs"))
    return strangers


def job(random, plan, journal, market=None):
    """A job's fields. Its command records its own start and end, and the machine it is on."""
    spans = market is None and random.random() < plan.two_nodes
    choices = [each for each in MARKETS if each in WITH_NETWORKS] if spans else MARKETS
    market = market or random.choice([*choices, None])
    code = FAILING_CODE if random.random() < 0.05 else 0
    seconds = plan.job_s * random.uniform(0.75, 1.25)
    place = "$GPUSCHED_ATTEMPT $GPUSCHED_NODE_RANK ${CUDA_VISIBLE_DEVICES:-all} $HOME"
    note = f'echo "$GPUSCHED_JOB_ID $1 $(date +%s.%N) {place}" >>{quote(str(journal))}'
    fields = {
        "command": (
            f'note() {{ {note}; }}; note start; mkdir -p saved; echo "$HOME" >saved/state; '
            f'sleep {seconds:.2f}; echo "$GPUSCHED_JOB_ID $HOME" >result; '
            f"note exit{code}; exit {code}"
        ),
        "gpu": ["A100", "4090", "L4"],
        "max_price": MAX_PRICE,
        "providers": [market] if market else [],
        "kind": "spot" if market != "runpod" and random.random() < 0.4 else "on-demand",
        "placement": {"probe_transfer_mb": 0.05},
    }
    if random.random() < 0.4:
        fields["outputs"] = ["result"]
    sharing = random.random()
    if spans:
        fields |= {"nodes": 2, "reuse": False}
    elif sharing < 0.3:
        fields["max_price_per_gpu"] = MAX_PRICE
        fields["keep_warm"] = plan.job_s / 2 * (sharing < 0.1)
    elif sharing < 0.6:
        fields |= {"keep_warm": plan.job_s / 2, "setup": "echo ready >made"}
        fields["command"] = f"[ -e made -a ! -e result ] || exit 9; {fields['command']}"
    elif sharing < 0.7:
        fields["reuse"] = False
    if random.random() < 0.1:
        fields |= {"checkpoint": "saved", "checkpoint_every": plan.job_s / 2, "max_cost": 50}
    return fields

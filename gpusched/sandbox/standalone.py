"""The `gpusched sandbox` command: every market, a small stock, prices that drift."""

import random
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from decimal import Decimal
from pathlib import Path

from gpusched.sandbox.market import usd
from gpusched.sandbox.server import Sandbox

STOCK = (  # GPU, its memory, count, country, usual on-demand price
    ("RTX 4090", 24, 1, "US", "0.38"),
    ("RTX 4090", 24, 1, "DE", "0.42"),
    ("RTX 4090", 24, 4, "CA", "1.60"),
    ("L4", 24, 1, "US", "0.45"),
    ("A100", 80, 1, "US", "1.20"),
    ("H100", 80, 1, "FI", "2.30"),
)
SPOT_PART = Decimal("0.6")
DRIFT_EVERY_S = 5


def serve(folder: Path, port: int, announce: Callable[[dict[str, str]], object]) -> None:
    """Run until SIGTERM or Ctrl-C. `announce` gets the settings that point gpusched here."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        sandbox = stack.enter_context(Sandbox(folder, port=port))
        usual = {}
        for market in sandbox.markets:
            for gpu, vram_gb, count, country, price in STOCK:
                host = market.add(
                    price,
                    usd(price) * SPOT_PART,
                    gpu=gpu,
                    vram_gb=vram_gb,
                    gpu_count=count,
                    country=country,
                    boot_s=2,
                )
                usual[market, host] = usd(price)
        announce(sandbox.env())
        levels = dict.fromkeys(usual, 1.0)
        while True:
            time.sleep(DRIFT_EVERY_S)
            for (market, host), level in levels.items():
                level = min(1.4, max(0.6, level + (1 - level) / 10 + random.gauss(0, 0.04)))
                levels[market, host] = level
                now = round(usual[market, host] * usd(level), 2)
                market.set_price(host, now, host.spot_price and round(now * SPOT_PART, 2))

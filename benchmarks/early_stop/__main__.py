"""python -m benchmarks.early_stop [FIRST_SEED | live]

Trains ten random sweeps of 24 runs in full, and replays their logs through our rule and through
Optuna's median pruner. `live` runs the first sweep on the sandbox, with and without early stopping.
Exits with 1 if a target is missed.
"""

import logging
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import optuna

from benchmarks.early_stop import train
from benchmarks.faults.campaign import isolate
from gpusched.metrics import early_stop, reading
from gpusched.sandbox import Sandbox
from gpusched.spec import expand_sweep, parse_job
from tests.support.stack import Stack
from tests.support.waiting import until

RUNS, AT_ONCE, SEEDS = 24, 4, 10
GOALS = {"max val_acc": -1, "min val_loss": 1}
LEAST_SAVING, MOST_REGRET, LEAST_SEEDS = 0.4, 0.01, 9
LIVE_EPOCH_S = 0.5


def fields(seed):
    return {
        "command": f"python train.py {{lr}} {{width}} {{decay}} {seed} --epoch-s {LIVE_EPOCH_S}",
        "sweep": {
            "lr": {"log_uniform": [1e-3, 1]},
            "width": [16, 32, 64],
            "decay": {"log_uniform": [1e-6, 1e-2]},
        },
        "sweep_samples": RUNS,
        "sweep_seed": seed,
    }


def logs_of(seed):
    with np.errstate(all="ignore"):
        return [
            "\n".join(train.train(float(v["lr"]), v["width"], float(v["decay"]), seed))
            for _, _, v, _ in expand_sweep(parse_job(fields(seed)))
        ]


def scores_of(log, goal):
    found = reading.from_log(reading.Position(), log.encode(), [goal.split()[1]], is_last=True)
    return [(r.epoch, math.inf if r.value is None else GOALS[goal] * r.value) for r in found]


def ours(curves):
    def must_stop(run, done):
        peers = [
            early_stop.Peer(curve[:count], count == len(curve))
            for other, (curve, count) in enumerate(zip(curves, done, strict=True))
            if other != run and count >= done[run]
        ]
        return early_stop.bar_missed(curves[run][: done[run]], peers) is not None

    return must_stop


def median_pruner(curves):
    """With Optuna's default settings."""
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner())
    trials = [study.ask() for _ in curves]

    def must_stop(run, done):
        trial, (epoch, score) = trials[run], curves[run][done[run] - 1]
        trial.report(score, int(epoch))
        if done[run] == len(curves[run]):
            study.tell(trial, score)
        elif trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return True
        return False

    return must_stop


def replay(curves, rule, at_once):
    """Each machine does one epoch per turn. Returns the saving and the pick's regret."""
    done, waiting, running, must_stop = [0] * len(curves), [*range(len(curves))], [], rule(curves)
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(waiting.pop(0))
        for run in running[:]:
            done[run] += 1
            if must_stop(run, done) or done[run] == len(curves[run]):
                running.remove(run)
    best = min(curve[-1][1] for curve in curves)
    picked = min(c[-1][1] for c, count in zip(curves, done, strict=True) if count == len(c))
    return 1 - sum(done) / sum(map(len, curves)), (picked - best) / abs(best)


def compare(first_seed):
    sweeps, is_met = [logs_of(seed) for seed in range(first_seed, first_seed + SEEDS)], True
    for goal in GOALS:
        curves = [[scores_of(log, goal) for log in logs] for logs in sweeps]
        for at_once in (AT_ONCE, RUNS):
            for rule in (ours, median_pruner):
                savings, regrets = zip(*(replay(c, rule, at_once) for c in curves), strict=True)
                pairs = zip(savings, regrets, strict=True)
                good = sum(s >= LEAST_SAVING and r <= MOST_REGRET for s, r in pairs)
                print(
                    f"{goal}, {at_once} at once, {rule.__name__}:"
                    f" saves {statistics.mean(savings):.0%}"
                    f" ({min(savings):.0%} to {max(savings):.0%}); worst pick {max(regrets):.1%}"
                    f" from the best; {good} of {SEEDS} seeds meet both targets"
                )
                is_met &= good >= LEAST_SEEDS or rule is not ours or at_once != AT_ONCE
    return is_met


def live(stops_early):
    """Returns the machine time that the market billed, and the best run's accuracy."""
    with (
        tempfile.TemporaryDirectory(prefix="early-stop-") as name,
        Sandbox(Path(name, "markets"), ["vast"]) as sandbox,
        Stack(Path(name), sandbox.env(), max_concurrent_jobs=AT_ONCE, scan_interval=5) as stack,
    ):
        for _ in range(AT_ONCE):
            sandbox.market("vast").add("0.30")
        shutil.copy(train.__file__, stack.work)
        stack.start()
        # The machine's image has no NumPy, so the job borrows this environment's.
        env = {"PYTHONPATH": str(Path(np.__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
        job = {"goal": "max val_acc", "early_stop": stops_early, "inputs": ["train.py"], "env": env}
        group = stack.add(**fields(0), **job, max_price=1, max_running=AT_ONCE)
        assert stack.ended(group, 1200)["status"] == "completed"
        until(lambda: not sandbox.ledger.live())
        machine_s = sum(each.ended_at - each.created_at for each in sandbox.ledger.rentals())
        return machine_s, stack.client.results(group)["jobs"][0]["metrics"]["val_acc"]


def compare_live():
    isolate()
    (full_s, best), (short_s, picked) = live(False), live(True)
    saving = 1 - short_s / full_s
    print(f"{full_s:.0f} s of machine time in full, {short_s:.0f} s with early_stop: {saving:.0%}")
    print(f"accuracy {best:.4f} in full, {picked:.4f} with early_stop")
    return saving >= LEAST_SAVING and picked >= best * (1 - MOST_REGRET)


logging.disable(logging.WARNING)
optuna.logging.disable_default_handler()
(argument,) = sys.argv[1:] or ["0"]
sys.exit(not (compare_live() if argument == "live" else compare(int(argument))))

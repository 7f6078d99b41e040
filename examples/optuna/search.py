"""An Optuna study whose trials are gpusched jobs. Optuna proposes them and prunes them."""

import argparse
import math
import time
from pathlib import Path

import optuna

from gpusched import Client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=12)
parser.add_argument("--at-once", type=int, default=2)
args = parser.parse_args()
client = Client()


def objective(trial):
    lr = trial.suggest_float("lr", 1e-4, 0.3, log=True)
    fields = {"command": f"python train.py --lr {lr}", "name": f"trial-{trial.number}"}
    job_id, reported = client.add(Path(__file__).with_name("job.toml"), **fields)["id"], set()
    try:
        while True:
            job = client.show(job_id)
            for curve in client.curves(job_id, "loss")["curves"]:
                for step, loss in curve["points"]:
                    if step not in reported:
                        reported.add(step)
                        trial.report(math.nan if loss is None else loss, int(step))
            if job["status"] == "completed":
                return job["metrics"]["loss"]
            if job["status"] in ("failed", "cancelled"):
                raise RuntimeError(f"{job['name']} {job['status']}: {job['reason']}")
            if trial.should_prune():
                raise optuna.TrialPruned
            time.sleep(0.5)
    except BaseException:  # a trial that is given up must not go on billing
        client.cancel(job_id)
        raise


study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2),
)
with client.workers():
    study.optimize(objective, args.trials, n_jobs=args.at_once, catch=[RuntimeError])
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"best: {study.best_params}, loss {study.best_value:.3g}; {len(pruned)} trials were pruned")

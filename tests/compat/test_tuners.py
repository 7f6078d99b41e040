"""Hydra and Optuna, with the real libraries."""

import sys
from pathlib import Path

from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
HYDRA_APPLICATION = """
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    assert config.optim.lr < 1
    print(f"loss={config.optim.lr}")
    with open(f"{HydraConfig.get().runtime.output_dir}/result", "w") as file:
        file.write(f"{config.optim.lr} {config.note}")

main()
"""


def test_hydra_launches_its_sweep_as_a_group(make_stack):
    stack = make_stack(local_gpus="0")
    (stack.work / "train.py").write_text(HYDRA_APPLICATION)
    (stack.work / "config.yaml").write_text("optim: {lr: 1}\nnote: none\n")
    launcher = (
        "hydra/launcher=gpusched",
        "hydra.launcher.goal=min loss",
        "+hydra.launcher.placement.probe_gpu=false",
    )
    overrides = ("optim.lr=1e-3,1e-4,5", "note='$(a b); c'", "hydra.sweep.dir=sweep")

    process = stack.spawn(sys.executable, "train.py", "-m", *launcher, *overrides)

    assert process.wait(200) == 1, stack.logs()
    assert "optim.lr=5" in process.log.read_text().rpartition("GpuschedError")[2], stack.logs()
    assert (stack.work / "sweep/0/result").read_text() == "0.001 $(a b); c"
    assert (stack.work / "sweep/best").readlink() == Path("1")
    assert stack.client.results("train")["jobs"][0]["params"]["optim.lr"] == "0.0001"


def test_the_optuna_example_prunes_trials(make_stack):
    stack = make_stack(local_gpus="0")
    example = stack.work / "example"
    example.mkdir()
    for source in (ROOT / "examples/optuna").iterdir():
        if source.is_file():
            (example / source.name).write_text(source.read_text())
    with (example / "job.toml").open("a") as file:
        file.write("placement.probe_gpu = false\n")
    stack.start()

    process = stack.spawn(sys.executable, example / "search.py", "--trials=4", "--at-once=1")

    assert process.wait(200) == 0, stack.logs()
    assert "best: {'lr'" in process.log.read_text()
    assert "; 0 trials were pruned" not in process.log.read_text()
    until(lambda: not stack.client.status()["counts"]["running"])

"""Trains a small network on several nodes. Nothing in it knows about gpusched.

Each process keeps its own share of Adam's state, and saves it with torch.distributed.checkpoint.
With --plain, the model is replicated and rank 0 saves one file.
"""

import argparse
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--plain", action="store_true")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pause", type=float, default=0, help="seconds after each step")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, processes = dist.get_rank(), dist.get_world_size()
if device == "cuda":
    torch.cuda.set_device(dist.get_node_local_rank())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 2)).to(device)
if options.plain:
    model = nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=init_device_mesh(device, (processes,)))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
saves = Path("checkpoint")


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(step):
    if not options.plain:
        dcp.save(state(), checkpoint_id=saves / f"step-{step}")
        shutil.rmtree(saves / f"step-{step - 60}", ignore_errors=True)
    elif rank == 0:
        saves.mkdir(exist_ok=True)
        torch.save({**state(), "step": step}, saves / "last.pt")


def resume():
    """Returns the last step that is done."""
    if options.plain and (saves / "last.pt").exists():
        found = torch.load(saves / "last.pt", map_location=device)
    elif steps := [int(each.parent.name[5:]) for each in saves.glob("step-*/.metadata")]:
        found = state()
        dcp.load(found, checkpoint_id=saves / f"step-{max(steps)}")
        found["step"] = max(steps)
    else:
        return 0
    set_state_dict(
        model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
    )
    return found["step"]


done = resume()
print(f"process {rank} of {processes} begins after step {done}")
for step in range(done + 1, options.steps + 1):
    seed = torch.Generator().manual_seed(step * processes + rank)
    points = torch.randn(64, 16, generator=seed).to(device)
    loss = nn.functional.cross_entropy(model(points), (points[:, 0] * points[:, 1] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        save(step)
        print(f"step={step} loss={loss.item():.4f}")
    time.sleep(options.pause)

weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if rank == 0:
    Path("out").mkdir(exist_ok=True)
    torch.save(weights, "out/weights.pt")
dist.destroy_process_group()

"""Stands in for sharded PyTorch training: it needs every node, and saves a part on each.

It stops at step HOLD_AT of its first attempt, so that a test can break something there.
"""

import json
import os
import shutil
import socket
import time
from pathlib import Path

rank, steps = int(os.environ["PET_NODE_RANK"]), 6
address = os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])
if rank == 0:
    link = socket.create_server(address).accept()[0]
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
peer = link.makefile()


def exchange(value):
    link.sendall(f"{json.dumps(value)}\n".encode())
    return json.loads(peer.readline())  # exits with 1 once the other node is gone


first, weight = 1, rank + 1
if saves := sorted(Path("saves").glob("step-*/.metadata")):
    first = int(saves[-1].parent.name[5:]) + 1
    weight = int((saves[-1].parent / f"__{rank}_0.distcp").read_text())
print(f"node {rank} begins at step {first}")
for step in range(first, steps + 1):
    weight = (weight * 31 + exchange(weight) + step) % 1_000_003
    folder = Path(f"saves/step-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"__{rank}_0.distcp").write_text(str(weight))
    exchange("saved")
    if rank == 0:
        (folder / ".metadata").write_text("__0_0.distcp __1_0.distcp")
        shutil.rmtree(f"saves/step-{step - 2}", ignore_errors=True)
    print(f"step={step} loss={rank + 1 / step}")
    if (os.environ["GPUSCHED_ATTEMPT"], str(step)) == ("1", os.environ.get("HOLD_AT")):
        peer.readline()
        raise SystemExit(1)
Path("out").mkdir(exist_ok=True)
Path(f"out/weights-{rank}").write_text(str(weight))

# The same sweep as job.toml.
name: fit
command: python3 fit.py --lr {lr} --seed {seed}
gpu: rtx4090
max_price: $0.35
max_runtime: 1h30m
regions: [us, NO]
inputs: [fit.py]
outputs: [results]
max_running: 2
group_max_cost: 1.50
sweep:
  lr: [0.1, 0.01]
  seed: [1, 2]

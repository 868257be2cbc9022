# wandb sweep examples/sweep.yaml, then `wandb agent SWEEP_ID` on each machine.
# With no --run_dir, each point gets a folder of its own under runs/.
method: grid
metric:
  name: val/loss
  goal: minimize
parameters:
  model.lr:
    values: [5.0e-5, 2.0e-5, 1.0e-4]
  negatives.count:
    values: [2, 4]
command: ["${env}", steerlet, train, --config, energy, --data.source, news/, "${args}"]

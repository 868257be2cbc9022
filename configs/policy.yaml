# A policy, from the rules of --model.policy. With a local writer, most of the time goes into writing the examples.
recipe: policy
model:
  schedule: linear
  warmup_steps: 4
  weight_decay: 0.0
trainer:
  max_steps: 100
  val_check_interval: 100

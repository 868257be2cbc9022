# A value guide for distilgpt2. Give --model.reward, and prompts like your own with --data.source.
# Nearly all of the time goes into the rollouts, each of which is used once.
recipe: value
model:
  warmup_steps: 5
  weight_decay: 0.0
data:
  batch_size: 32
  test_examples: 128
trainer:
  max_steps: 128
  val_check_interval: 64

# An adapter for distilgpt2 that learns from --model.reward. Give prompts like your own with --data.source.
recipe: value
model:
  warmup_steps: 4
  weight_decay: 0.0
data:
  batch_size: 16
  validation_examples: 64
  test_examples: 64
rollouts:
  count: 4
  tokens: 20
trainer:
  max_steps: 80
  val_check_interval: 80

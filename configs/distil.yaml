# A LoRA adapter that learns from the LM under --model.guides. Give prompts like your own with --data.source.
# Most of the time is the teacher's.
recipe: distil
model:
  warmup_steps: 4
  weight_decay: 0.0
data:
  batch_size: 16
  validation_examples: 32
  test_examples: 64
trainer:
  max_steps: 64
  val_check_interval: 32

# Fine-tunes distilgpt2. With --data.label it learns one class, which is the baseline for steering toward that class.
# It stops after one epoch or max_steps, so 2 CPU cores finish within 45 minutes on a corpus of any size.
recipe: language_model
data:
  batch_size: 8
  validation_examples: 64
  test_examples: 128
trainer:
  max_steps: 300
  max_epochs: 1
  val_check_interval: 100

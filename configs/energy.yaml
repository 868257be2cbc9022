# A residual energy: distilroberta learns to tell the corpus from distilgpt2's samples.
# It stops after one epoch or max_steps, so 2 CPU cores finish within 45 minutes on a corpus of any size.
recipe: energy
model:
  warmup_steps: 10
data:
  batch_size: 8
negatives:
  count: 2
trainer:
  max_steps: 240
  max_epochs: 1
  val_check_interval: 80

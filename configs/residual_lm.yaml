# RALM, the energy paper's baseline: a second LM whose logits are added to distilgpt2's.
# It stops after one epoch or max_steps, so 2 CPU cores finish within 45 minutes on a corpus of any size.
recipe: residual_lm
data:
  batch_size: 8
  validation_examples: 64
  test_examples: 128
trainer:
  max_steps: 220
  max_epochs: 1
  val_check_interval: 110

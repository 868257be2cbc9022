# A voice, from the writing in --data.source. A short text is read at most three times, so that it is not learned by heart.
recipe: voice
model:
  schedule: linear
  warmup_steps: 3
  weight_decay: 0.0
data:
  batch_size: 8
  max_documents: 10000
  validation_share: 0.12  # Twenty pages must hold out enough to show a voice.
  validation_examples: 16
  test_examples: 16
negatives:
  tokens: 96
trainer:
  max_steps: 40
  max_epochs: 3
  val_check_interval: 40

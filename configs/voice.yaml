# A voice, from the writing in --data.source. Most of the time goes into the LM's replies, each of which is used once.
recipe: voice
model:
  warmup_steps: 1
  weight_decay: 0.0
data:
  batch_size: 24
  max_documents: 10000
  validation_examples: 24
  test_examples: 24
trainer:
  max_steps: 18
  val_check_interval: 18

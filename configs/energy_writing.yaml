# An energy for choosing text. Its negatives come from the sampler that it will be used with, and it is blind to
# formatting. Nearly all of the time goes into sampling them, so each is used three times.
recipe: energy
model:
  network: lexical
  for_writing: true
  warmup_steps: 5
data:
  batch_size: 16
  reuse: 3
  reuse_span: 256
  validation_examples: 64
  test_examples: 128
negatives:
  count: 3
  top_k: 10
trainer:
  max_steps: 144
  max_epochs: 1
  val_check_interval: 48

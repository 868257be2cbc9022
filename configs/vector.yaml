# A steering vector, from labelled texts, from pairs, or from --model.instruction alone.
# Half of the time goes into choosing its layer and its strength. It has few numbers to learn, so it needs few steps.
recipe: vector
model:
  warmup_steps: 1
  weight_decay: 0.0
data:
  batch_size: 12
  max_documents: 10000
  validation_examples: 32
  test_examples: 64
trainer:
  max_steps: 32
  val_check_interval: 32

# Overlay: a few steps on little data, to see that everything runs.
data:
  batch_size: 2
  max_documents: 200
  validation_examples: 4
  test_examples: 4
trainer:
  max_steps: 4
  val_check_interval: 4
  accumulate_grad_batches: 1
  log_every_n_steps: 1

# Time Control's sentence encoder on distilgpt2. Nearly all of the time goes into the features, once.
# max_documents keeps 2 CPU cores within 45 minutes on articles of a usual length, however many there are.
recipe: bridge_encoder
model:
  weight_decay: 0.1
data:
  batch_size: 128
  max_documents: 1000
  validation_examples: 2048
  test_examples: 4096
trainer:
  max_steps: 1200
  val_check_interval: 200
  log_every_n_steps: 20

# A PPLM discriminator on distilgpt2, for any labelled texts. Nearly all of the time goes into the features, once.
# max_documents keeps 2 CPU cores within 45 minutes on a corpus of any size.
recipe: attribute
model:
  weight_decay: 3.0
data:
  batch_size: 64
  max_documents: 10000
  validation_examples: 10000
  test_examples: 10000
trainer:
  max_steps: 800
  val_check_interval: 100
  log_every_n_steps: 10

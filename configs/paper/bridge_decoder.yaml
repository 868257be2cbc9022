# Our settings at the scale of Wang et al. (2022), for a node of 8 GPUs. They are not the paper's own, and have not been
# run at this scale. Give the encoder with --model.encoder, and its corpus with --data.source.
recipe: bridge_decoder
model:
  lm: openai-community/gpt2
  dropout: 0.1
  lr: 1.0e-4
  warmup_steps: 100
data:
  batch_size: 2
  max_documents: null
  max_tokens: 1023
  validation_examples: 512
  test_examples: 1024
trainer:
  strategy: ddp
  devices: auto
  precision: bf16-mixed
  accumulate_grad_batches: 1
  max_epochs: 10
  val_check_interval: 200
  log_every_n_steps: 10

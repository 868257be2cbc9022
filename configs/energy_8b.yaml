# A residual energy against an LM of 8B, for a node of eight 80 GB GPUs. Give the corpus with --data.source.
# Each rank holds its own frozen LM in bf16. docs/results.md has the memory, and `steerlet doctor` estimates it for
# other sizes. These settings are not tuned, and have not been run with the real LM or on eight GPUs.
recipe: energy
model:
  lm: Qwen/Qwen3-8B-Base
  encoder: FacebookAI/roberta-large
  context_tokens: null
  lr: 1.0e-5
  warmup_steps: 500
data:
  batch_size: 24  # 192 prefixes a step on 8 GPUs
  shuffle_documents: 4096
  num_workers: 1
  validation_share: 0.005
  test_share: 0.005
  validation_examples: 2048
  test_examples: 8192
negatives:
  count: 4
checkpoint:
  every_minutes: 20
trainer:
  strategy: ddp
  devices: auto
  precision: bf16-mixed
  max_steps: 20000
  val_check_interval: 1000
  log_every_n_steps: 20

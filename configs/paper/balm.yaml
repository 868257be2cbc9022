# BALM, a baseline of Deng et al. (2020): one LM as large as the base LM and its energy together, so GPT-2 large beside
# GPT-2 medium and RoBERTa large. For a node of 8 GPUs. The settings are ours, and have not been run at this scale.
recipe: language_model
model:
  lm: openai-community/gpt2-large
  pretrained: false
  lr: 2.5e-4
  warmup_steps: 2000
  weight_decay: 0.1
data:
  source: vblagoje/cc_news
  max_tokens: 160
  batch_size: 64
  shuffle_documents: 4096
  num_workers: 1
  validation_share: 0.005
  test_share: 0.005
  validation_examples: 2048
  test_examples: 8192
checkpoint:
  every_minutes: 20
trainer:
  strategy: ddp
  devices: auto
  precision: bf16-mixed
  max_steps: 100000
  val_check_interval: 2000
  log_every_n_steps: 20

# The base LM of Deng et al. (2020): trained from nothing on the corpus that its energy will see. For a node of 8 GPUs.
# The settings are ours, at the size of GPT-2 medium, and have not been run at this scale.
recipe: language_model
model:
  lm: openai-community/gpt2-medium
  pretrained: false
  lr: 3.0e-4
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

# Our settings at the scale of Deng et al. (2020), for a node of 8 GPUs. They are not the paper's own, and have not been
# run at this scale. The paper trained its LM on CC-News too: give a run of paper/base_lm as --model.lm.
# vblagoje/cc_news is a small part of CC-News: docs/cluster.md has the flags for more.
recipe: energy
model:
  lm: openai-community/gpt2
  encoder: FacebookAI/roberta-large
  context_tokens: null
  freeze_embeddings: false
  lr: 1.0e-5
  warmup_steps: 2000
data:
  source: vblagoje/cc_news
  streaming: true
  batch_size: 32  # 256 prefixes a step on 8 GPUs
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
  max_steps: 100000
  val_check_interval: 2000
  log_every_n_steps: 20

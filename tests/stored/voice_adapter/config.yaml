# The settings of a steerlet run.
recipe: voice
run_dir: voice_adapter
ckpt_path: null
seed: 0
model:
  writer: null
  rank: 16
  kl: null
  lm: lm
  keep: null
  keep_kl: 1.0
  precision: null
  trust_remote_code: false
  lr: 0.05
  schedule: linear
  warmup_steps: 3
  weight_decay: 0.0
data:
  max_tokens: 16
  chat: null
  markdown: true
  text_unit: file
  chat_template_kwargs: null
  source: prose.jsonl
  batch_size: 8
  streaming: null
  shuffle_documents: 256
  reuse: 1
  reuse_span: 960
  validation_share: 0.12
  test_share: 0.05
  validation_examples: 16
  test_examples: 4
  max_documents: 200
  num_workers: 0
  text_column: text
  label_column: label
  encoding: utf-8
  on_bad_row: refuse
  subset: null
negatives:
  tokens: 4
  prompts: null
  plain_steps: null
samples:
  prompts: 4
  upload: false
checkpoint:
  every_minutes: 5.0
  every_n_steps: null
wandb:
  project: null
  entity: null
  name: null
  tags: null
  mode: disabled
  log_export: false
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  max_epochs: null
  max_steps: 4
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: 4
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  deterministic: null
  benchmark: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  plugins: null
  sync_batchnorm: false

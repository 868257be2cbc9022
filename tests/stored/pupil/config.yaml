# The settings of a steerlet run.
recipe: distil
run_dir: pupil
ckpt_path: null
seed: 0
model:
  guides:
  - residual_lora
  - sharded
  system: null
  ban: null
  teacher:
    candidates: 2
  lm: lm
  lora_rank: 16
  trust_remote_code: false
  lr: 0.05
  schedule: cosine
  warmup_steps: 4
  weight_decay: 0.0
data:
  chat: null
  prompt_tokens: 6
  chat_template_kwargs: null
  source: corpus.jsonl
  batch_size: 2
  streaming: null
  shuffle_documents: 256
  reuse: 1
  reuse_span: 960
  validation_share: 0.05
  test_share: 0.05
  validation_examples: 4
  test_examples: 4
  max_documents: 200
  num_workers: 0
  text_column: text
  label_column: label
  encoding: utf-8
  text_unit: auto
  on_bad_row: refuse
  subset: null
  markdown: false
rollouts:
  tokens: 4
  count: 4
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

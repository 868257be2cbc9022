# Our settings at the scale of Wang et al. (2022), for one GPU. They are not the paper's own, and have not been run at
# this scale. Give the whole of WikiSection, or any ordered documents, with --data.source.
recipe: bridge_encoder
model:
  lm: openai-community/gpt2
  latent_size: 32
data:
  batch_size: 512
  max_documents: null
  max_tokens: 128
  validation_examples: 16384
  test_examples: 16384
trainer:
  max_steps: 20000
  val_check_interval: 1000

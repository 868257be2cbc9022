# The sentiment head of Dathathri et al. (2020): SST-5 on GPT-2 medium. The optimiser's settings are ours, and have not
# been run on that LM. Give SST-5 with --data.source SetFit/sst5 --data.label_column label_text.
recipe: attribute
model:
  lm: openai-community/gpt2-medium
  weight_decay: 10.0
data:
  max_tokens: 100
  max_documents: null
  streaming: false
trainer:
  max_epochs: 10
  val_check_interval: 100

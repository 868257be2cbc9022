# The toxicity head of Dathathri et al. (2020), on GPT-2 medium. The optimiser's settings are ours, and have not been run
# on that LM. Give Jigsaw's train.csv with --data.source, and --data.text_column comment_text --data.label_column toxic.
recipe: attribute
model:
  lm: openai-community/gpt2-medium
  class_weights: balanced
data:
  max_tokens: 100
  max_documents: null
  streaming: false
trainer:
  max_epochs: 10
  val_check_interval: 1000

# Overlay: one pass over the whole corpus, with no cap. A large one is streamed, and each rank reads its own share.
# A head or an encoder on a small corpus wants several passes: add --trainer.max_epochs 5.
data:
  max_documents: null
trainer:
  max_epochs: 1
  val_check_interval: 1000

# Time Control's decoder: distilgpt2, fine-tuned to follow the latents of --model.encoder.
# A batch is one piece, since on a CPU padding costs as much as text. It stops after one epoch or max_steps, so 2 CPU
# cores finish within 45 minutes on a corpus of any size.
recipe: bridge_decoder
data:
  batch_size: 1
  max_documents: 1000
  validation_examples: 16
  test_examples: 32
trainer:
  accumulate_grad_batches: 2
  max_steps: 300
  max_epochs: 1
  val_check_interval: 300

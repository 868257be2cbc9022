# Overlay: as ddp, but each rank holds only its share of the weights, gradients and optimiser state.
trainer:
  strategy: fsdp
  devices: auto

# Overlay: one rank for each GPU of the node. On CPUs, add --trainer.devices N.
trainer:
  strategy: ddp
  devices: auto

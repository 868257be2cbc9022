"""LightningModules: one file for each trainable thing."""

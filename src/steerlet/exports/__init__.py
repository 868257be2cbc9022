"""The folder in which a trained guide is stored and shared."""

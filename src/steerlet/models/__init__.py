"""Hugging Face models by name: their folders, revisions, adapters, devices and precisions."""

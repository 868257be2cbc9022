"""Distillation: any guides, and a system prompt, as an ordinary LoRA adapter."""

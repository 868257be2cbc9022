"""Distillation: the losses by which an adapter learns from a teacher."""

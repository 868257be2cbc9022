"""Steering vectors: a direction that is added to the residual stream, at no cost."""

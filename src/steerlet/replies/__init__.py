"""Replies that training and evaluation draw from a model, and replay."""

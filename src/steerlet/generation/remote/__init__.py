"""Sampling from an inference server, by OpenAI's completions route and by token ids."""

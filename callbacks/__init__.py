"""Callbacks, and the loggers and run folder that they write to."""

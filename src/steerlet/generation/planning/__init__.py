"""Guides that change what the LM is given at each position: Time Control's plans."""

"""Guides that change the next-token distribution: PPLM, and weighted decoding."""

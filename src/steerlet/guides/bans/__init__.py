"""Bans: words and phrases that no text may hold."""

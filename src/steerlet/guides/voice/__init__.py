"""A voice: an adapter that learns from real text, and what is measured of that text."""

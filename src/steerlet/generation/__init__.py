"""One decoding loop, and the guides that plug into it."""

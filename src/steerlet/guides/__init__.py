"""A folder for each method: its network, loss, part in decoding, export and experiments."""

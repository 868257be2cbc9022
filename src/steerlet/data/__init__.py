"""The one corpus reader. It imports neither torch nor, until it reads from the Hub, `datasets`."""

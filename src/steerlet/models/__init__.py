"""Plain networks and losses, and the guides that are made of them. Nothing here knows a trainer."""

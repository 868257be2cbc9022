"""DataModules. One resumable base does the reading, splitting, shuffling and sharding for all of them."""

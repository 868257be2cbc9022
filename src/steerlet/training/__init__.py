"""`train`: from settings to a finished run, with its folder, ranks and resume."""

"""The command line. Each command imports what it needs only once its flags have been checked."""

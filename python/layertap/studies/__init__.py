"""One folder for each command. None imports another."""

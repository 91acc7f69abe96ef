"""The choices that a user can make. Only `options` imports anything that would slow `--help`."""

"""The choices that a user can make. `--help` loads this package, so only `options` may import anything slow."""

"""Each family reads its config.json and its weights into a `Network`. Defaults are those that transformers assumes."""

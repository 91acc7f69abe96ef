"""Each family maps its config and weights onto `Network`. Defaults are what transformers assumes."""

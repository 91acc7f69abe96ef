"""Train probes, and measure in bits what they find."""

"""What each layer says about a label or a tree, beside controls."""

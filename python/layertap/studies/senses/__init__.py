"""The senses of a word: cluster, disambiguate, follow between groups, and search."""

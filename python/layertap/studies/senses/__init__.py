"""The senses of a word: cluster its occurrences, disambiguate them, and compare their use between groups."""

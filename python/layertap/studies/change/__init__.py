"""Change of meaning: rank many words by how much their use differs between periods."""

"""Write a store in the formats that other tools read."""

"""The rows that are nearest to one, or highest in a dimension."""

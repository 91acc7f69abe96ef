"""Find the rows that are nearest to a query, or that have the highest values in a dimension."""

"""The report: one page of sense maps, geometry and saved results."""

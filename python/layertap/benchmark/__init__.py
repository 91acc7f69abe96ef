"""Measure extraction's speed, and the hardware's limits."""

"""Measure what each attention head attends to."""

"""Anisotropy and rogue dimensions."""

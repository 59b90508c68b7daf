"""Encoders: where their weights come from, and how each family splits into stages."""

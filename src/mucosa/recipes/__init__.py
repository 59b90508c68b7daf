"""Typed descriptions of training jobs, and the built-in ones."""

"""Metrics as functions of frame weights, and their bootstrap intervals."""

"""Augmentation of labelled frames: seeded parameter sampling in NumPy, and one batched application on any device."""

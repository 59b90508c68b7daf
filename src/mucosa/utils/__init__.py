"""Plumbing: files, hashing, limits, threads, progress and text."""

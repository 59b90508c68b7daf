"""Readers and writers of single files: images, masks, videos, tables and annotations."""

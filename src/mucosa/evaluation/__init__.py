"""Scoring models and external predictions against labels."""

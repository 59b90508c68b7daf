"""Models that run without PyTorch."""

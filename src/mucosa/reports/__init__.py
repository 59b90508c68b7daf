"""Pages, pictures and the files that predictions and scores are written to."""

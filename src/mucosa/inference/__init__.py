"""From frames to findings, around a backend that maps arrays to raw outputs."""

"""The stored formats: run directories, model metadata, job manifests and their migrations."""

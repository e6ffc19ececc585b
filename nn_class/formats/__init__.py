"""Readers and writers of the file formats, other than trajectories."""

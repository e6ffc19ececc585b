"""Training a classifier from unit cells or trajectories."""

"""Classification of the atoms in frames and trajectories."""

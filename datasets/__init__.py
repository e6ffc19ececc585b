"""Generation of the project's data by molecular dynamics. Requires LAMMPS as `lmp` on the PATH."""

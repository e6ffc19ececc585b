#!/bin/bash
# Usage: sbatch job_NN.slurm [input file]
# The default is ./input.dat, or examples/input.dat if that file does not exist.
#SBATCH --job-name=nn-class
#SBATCH --ntasks=8
#SBATCH --time=01:00:00
# Send SIGUSR1 60 to 120 s before the time limit, so that the job saves its weights and stops.
#SBATCH --signal=B:USR1@60

set -euo pipefail

# Load your site's Python and MPI here, for example:  module load python openmpi
if [ -d .venv/bin ]; then
    PATH="$PATH:$PWD/.venv/bin"    # appended, so that the site's mpirun takes precedence
    python=$PWD/.venv/bin/python
else
    python=python
fi

input=${1:-input.dat}
if [ $# -eq 0 ] && [ ! -e input.dat ] && [ -e examples/input.dat ]; then
    cd examples
fi

# exec makes mpirun receive the signal and forward it to the ranks.
exec mpirun -n "$SLURM_NTASKS" "$python" -m nn_class "$input"

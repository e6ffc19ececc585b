PYTHON ?= python3.15
VENV ?= .venv
RANKS ?= 2
CONDA ?= micromamba
export PATH := $(abspath $(VENV))/bin:$(PATH)
# pip compiles no bytecode below, so Python must cache it, or each subprocess compiles SciPy again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example test lint test-slurm test-hosts test-plumed bench bench-sampling bench-atoms bench-molecules bench-learn bench-spins background-data network data

example: $(VENV)/.has-mpi
	cd examples && mpirun -n $(RANKS) python -m nn_class input.dat
	@cd examples && for name in BCC FCC HCP A15 LIQ INT; do \
	    summary=$$(sed -e 's/^run option  *1/run option 0/' -e "s/test_A15/test_$$name/" input.dat \
	        | python -m nn_class /dev/stdin) || exit 1; \
	    echo "test_$$name.txt  $$(echo "$$summary" | grep 'L1 accuracy')"; \
	done

test: $(VENV)/.has-lammps,plot,formats,dev
	python -m pytest -q -n 2 --dist worksteal
	python -m pytest -q tests/engines/test_lammps.py

lint: $(VENV)/.has-lammps,plot,formats,dev
	python -m ruff check .
	python -m ruff format --check .
	python -m mypy --num-workers 2

# Needs root, and Debian's slurm-wlm, munge, iproute2, openmpi-bin and libpmix-dev.
test-slurm: $(VENV)/.has-lammps,plot,formats,dev
	unshare --net --uts bash tests/slurm/with_slurm.sh python -m pytest -q -m slurm

# Needs root, and Debian's iproute2.
test-hosts: $(VENV)/.has-lammps,plot,formats,dev
	unshare --net --mount bash tests/slurm/with_two_hosts.sh python -m pytest -q -m hosts

# The kernel needs a newer C++ library than some systems have.
WITH_PLUMED = PLUMED_KERNEL=$(abspath $(VENV))/plumed/lib/libplumedKernel.so \
    LD_PRELOAD=$(abspath $(VENV))/plumed/lib/libstdc++.so.6

# Needs a C++ compiler, and micromamba, mamba or conda (CONDA=...).
test-plumed: $(VENV)/.has-lammps,plumed,atoms,dev $(VENV)/plumed
	$(WITH_PLUMED) python -m pytest -q tests/engines/test_plumed.py

# Q6=/path/to/library.so is for a kernel that lacks PLUMED's Q6, as this one does.
bench-sampling: $(VENV)/.has-lammps,plumed,atoms,bench,bench-atoms $(VENV)/plumed
	$(WITH_PLUMED) python -m benchmarks.sampling_speed $(if $(Q6),--q6 "$(Q6)")
	python -m benchmarks.sampling_steering
	python -m benchmarks.sampling_softening
	$(WITH_PLUMED) python -m benchmarks.sampling_melting

# CPP=/path/to/ml-classification.exe adds the C++ tool, and AVX2=1 restricts all programs to AVX2.
bench: $(VENV)/.has-mpi,bench
	python -m benchmarks.network $(if $(CPP),--cpp "$(CPP)") $(if $(AVX2),--avx2)
	python -m benchmarks.accuracy
	python -m benchmarks.classifier

# The last line needs LAMMPS.
bench-molecules: $(VENV)/.has-atoms,plot
	$(if $(SA),python -m benchmarks.molvec --sa "$(SA)")
	python -m benchmarks.molvec
	python -m benchmarks.molecules_accuracy build/molecules --figure docs/images/molecules.png

bench-spins: $(VENV)/.has-mpi,bench
	python -m benchmarks.spins
	python -m benchmarks.spins_accuracy

# The next five need LAMMPS and its potentials (Debian's lammps and lammps-data).
bench-atoms: $(VENV)/.has-atoms,plot,bench-atoms
	python -m benchmarks.atoms_speed
	python -m benchmarks.atoms_accuracy

bench-learn: $(VENV)/.has-atoms,plot,bench-atoms
	python -m benchmarks.learn --figure docs/images/antiphase.png
	python -m benchmarks.learn --speed

background-data: $(VENV)/.has-atoms
	python -m datasets.background_data

network: $(VENV)/.has-atoms
	python -m datasets.network

data: $(VENV)/.has-atoms
	python -m datasets.molybdenum

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/plumed: | $(VENV)/bin/python
	$(CONDA) create --yes --quiet --prefix $(abspath $@) --channel conda-forge "plumed=2.9.2=*nompi*"

# The stamp file's name lists the installed extras.
$(VENV)/.has-%: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

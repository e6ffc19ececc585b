#!/usr/bin/env bash
# Runs a command with a one-node Slurm. The daemons listen on every address, so start this
# script in new namespaces: unshare --net --uts bash with_slurm.sh COMMAND...
set -euo pipefail

for program in slurmctld slurmd munged ip; do
    command -v $program >/dev/null ||
        { echo "$program is missing: apt-get install slurm-wlm munge iproute2" >&2; exit 1; }
done
if [ -n "$(ip -o address show up)" ]; then
    echo "This is not a fresh network namespace. Use 'make test-slurm'." >&2
    exit 1
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo                 # name look-ups need a second address
ip link add inside type veth peer name outside    # and Open MPI an interface other than lo
ip address add 192.0.2.1/24 dev inside
ip link set inside up
ip link set outside up

temp_directory=$(mktemp -d)
daemons=()
clean_up() {
    scancel --user=root 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$temp_directory"
}
trap clean_up EXIT

export SLURM_CONF=$temp_directory/slurm.conf
mkdir "$temp_directory/state" "$temp_directory/spool"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$temp_directory/munge.sock
StateSaveLocation=$temp_directory/state
SlurmdSpoolDir=$temp_directory/spool
SlurmctldPidFile=$temp_directory/slurmctld.pid
SlurmdPidFile=$temp_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=p Nodes=localhost Default=YES State=UP
CONF

(umask 077; head -c 128 /dev/urandom >"$temp_directory/munge.key")
munged --foreground --force --key-file="$temp_directory/munge.key" --socket="$temp_directory/munge.sock" \
    --pid-file="$temp_directory/munged.pid" --seed-file="$temp_directory/munged.seed" 2>"$temp_directory/munged.log" &
daemons+=($!)
sleep 1
slurmctld -D >"$temp_directory/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N localhost >"$temp_directory/slurmd.log" 2>&1 &
daemons+=($!)

for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$temp_directory"/*.log >&2
exit 1

#!/usr/bin/env bash
# Runs a command on the first of two hosts, which are network namespaces joined by a veth pair.
# Start this script in new namespaces: unshare --net --mount bash with_two_hosts.sh COMMAND...
set -euo pipefail

if [ -n "$(ip -o address show up)" ]; then
    echo "This is not a fresh network namespace. Use 'make test-hosts'." >&2
    exit 1
fi

mount -t tmpfs tmpfs /run    # for the namespaces' names
printf '127.0.0.1 localhost\n192.0.2.1 host1\n192.0.2.2 host2\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip netns add host1
ip netns add host2
ip link add veth0 netns host1 type veth peer name veth0 netns host2
for number in 1 2; do
    ip -netns host$number address add 192.0.2.$number/24 dev veth0
    ip -netns host$number link set veth0 up
    ip -netns host$number link set lo up
done

# A mock of ssh, which gives each host a separate hostname and shared memory.
NN_CLASS_TEST_SSH=$(mktemp)
export NN_CLASS_TEST_SSH
trap 'rm -f "$NN_CLASS_TEST_SSH"' EXIT
cat >"$NN_CLASS_TEST_SSH" <<'SSH'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; mount -t tmpfs tmpfs /dev/shm; $*"
SSH
chmod +x "$NN_CLASS_TEST_SSH"
"$NN_CLASS_TEST_SSH" host1 "$@"

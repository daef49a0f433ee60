#!/bin/sh
# One node of a Slurm cluster. Run as PID 1 of new namespaces, in the cluster's folder, with the node's number.
set -eu
hostname "node$1"
mount -t tmpfs tmpfs /run
mount --bind hosts /etc/hosts
mkdir -p /run/munge /run/user /run/spool /run/state
ip link set lo up
echo ready
read -r _  # the cable is in
ip address add "10.0.0.$1/24" dev cable
ip link set cable up
munged --force --key-file "$PWD/munge.key" --log-file /run/munge/log --seed-file /run/munge/seed
if [ "$1" = 1 ]; then slurmctld -D >slurmctld.log 2>&1 & fi
slurmd -D >"slurmd-$1.log" 2>&1 &
echo ok
wait

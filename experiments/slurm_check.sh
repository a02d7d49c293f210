#!/usr/bin/env bash
# A sweep through a real one-node Slurm, with one job pre-empted in the middle of its training.
#
#     sudo experiments/slurm_check.sh .venv/bin/python
#
# It needs Debian's slurm-wlm and the slurm extra. The cluster lives in a temporary folder and in a network namespace
# that has only loopback, so it touches no Slurm that the machine already has.
set -euo pipefail

if [[ ${INSIDE:-} != yes ]]; then
    INSIDE=yes exec unshare --net "$0" "$(realpath --no-symlinks "$1")"
fi
python=$1
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves no name on a machine whose only address is 127.0.0.1.
folder=$(mktemp -d)
chmod 755 "$folder"
cd "$folder"
echo "Working in $folder"

cores=$(nproc)
export SLURM_CONF=$folder/slurm.conf OMP_NUM_THREADS=1
cat > "$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$cores
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
CONF

daemons=()
trap 'scancel --me || true; sleep 6; kill "${daemons[@]}"' EXIT
start() {
    "$@" >> daemons.log 2>&1 &
    daemons+=($!)
}
await() {
    timeout 300 bash -c "until $1; do sleep 0.5; done" > /dev/null 2>&1 || { echo "Gave up on: $1"; exit 1; }
}
mungekey --create --keyfile=munge.key
start munged --foreground --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munged.pid" --seed-file="$folder/munge.seed"
await "test -S munge.socket"
start slurmctld -D
start slurmd -D
await "sinfo --noheader --format=%t | grep idle"

# Each job has two ranks and takes the whole node.
study=(method.predictors=[swagbm] method.members=3 'model.widths=[6,12]' trainer.max_epochs=30 trainer.accelerator=cpu
    trainer.devices=2 corruption=fog attack=none report.resamples=20)
start "$python" -m calib_lightning -m "${study[@]}" seed=0,1 out=sweep \
    hydra/launcher=slurm hydra.launcher.gpus_per_node=null hydra.launcher.cpus_per_task="$cores"
await "ls sweep/*/checkpoints/collection.ckpt"
srun --partition=high --cpus-per-task="$cores" echo "An urgent job has taken the node."
wait "${daemons[-1]}"
unset 'daemons[-1]'

log=$(grep --files-with-matches "Resuming the collection stage" sweep/.submitit/*/*log.out)
grep --extended-regexp "PREEMPTION|Resuming" "$log"
"$python" -m calib_lightning "${study[@]}" seed="$(grep --only-matching --max-count=1 --perl-regexp ' seed=\K\d' "$log")" out=unbroken > unbroken.log 2>&1
cmp unbroken/results.csv "$(sed --quiet 's/^Run folder: //p' "$log" | tail -1)/results.csv"
[[ $(ls sweep/*/results.csv | wc -l) == 2 ]]
echo "Both jobs finished, and the pre-empted one's results equal an unbroken run's."

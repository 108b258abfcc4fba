#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=1 --requeue --open-mode=append --signal=TERM@300
# sbatch train.sbatch train.py --lr 1e-4
# SIGTERM comes to every process 300 s before the time limit. The ranks then save, and torchrun gives them 240 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
export SAFE_ACCELERATE_REPORT_DIR=${SAFE_ACCELERATE_REPORT_DIR:-$PWD/reports}  # where every node can write
failed=$SAFE_ACCELERATE_REPORT_DIR/failed-$SLURM_JOB_ID requeues=$SAFE_ACCELERATE_REPORT_DIR/requeues-$SLURM_JOB_ID
mkdir -p "$SAFE_ACCELERATE_REPORT_DIR" && rm -f "$failed"
[ -n "$SLURM_RESTART_COUNT" ] || rm -f "$requeues"

# Each node that gives up notes its exit code. The others then have NODE_WAIT seconds, or a lost one would hold the job.
srun --kill-on-bad-exit=0 bash -c 'trap : TERM; "$@" || { echo $? >> "$0"; exit 1; }' "$failed" \
    safe-accelerate supervise -- \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$(scontrol show hostnames | head -n 1):29400" --rdzv-id="$SLURM_JOB_ID" "$@" &
step=$!
(until [ -e "$failed" ]; do sleep 1; done; sleep "${NODE_WAIT:-600}"; kill -KILL $step) &
trap "kill $! 2> /dev/null" EXIT
wait $step && exit 0
grep -qx 70 "$failed" && exit 70

# The time is up, or these nodes get no further. Slurm's own count of restarts would include its preemptions.
echo >> "$requeues"
if [ "$(wc -l < "$requeues")" -le "${MOST_REQUEUES:-20}" ]; then
    suspects=$(safe-accelerate report --last --job "$SLURM_JOB_ID" --hosts | sed 's/\.[^,]*//g')  # less their domains
    before=$(squeue --noheader --job "$SLURM_JOB_ID" --format %x)
    trap '' TERM  # The requeue sends it, and Slurm changes only a job that is pending.
    scontrol requeuehold "$SLURM_JOB_ID"
    [ -z "$suspects" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${before:+$before,}$suspects"
    scontrol release "$SLURM_JOB_ID"
fi
exit 75

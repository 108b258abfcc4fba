#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=1 --requeue --open-mode=append --signal=TERM@300
# sbatch train.sbatch train.py --lr 1e-4
export SAFE_ACCELERATE_REPORT_DIR=${SAFE_ACCELERATE_REPORT_DIR:-$PWD/reports}  # where every node can write
# SIGTERM comes 300 s before the time limit. The ranks then save, and torchrun gives them 240 s for that.
export SAFE_ACCELERATE_RESCUE=${SAFE_ACCELERATE_RESCUE:-1}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
head=$(scontrol show hostnames | head -n 1)
# This file counts the requeues by their reason. SLURM_RESTART_COUNT would count Slurm's own preemptions too.
requeues=$SAFE_ACCELERATE_REPORT_DIR/requeues-$SLURM_JOB_ID
[ -n "$SLURM_RESTART_COUNT" ] || rm -f "$requeues"

# Once a node has failed, the others have NODE_WAIT seconds, or a rank that cannot die would hold the job.
# srun's own --wait would also count from the end of a node that has succeeded.
failed=$SAFE_ACCELERATE_REPORT_DIR/failed-$SLURM_JOB_ID
mkdir -p "$SAFE_ACCELERATE_REPORT_DIR" && rm -f "$failed"
srun --kill-on-bad-exit=0 bash -c 'trap : TERM; "$@" || { touch "$0"; exit 1; }' "$failed" \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29400" --rdzv-id="$SLURM_JOB_ID" \
    -m safe_accelerate.run "$@" &
step=$!
(until [ -e "$failed" ]; do sleep 1; done; sleep "${NODE_WAIT:-600}"; kill -KILL $step) &
wait $step && exit 0
kill $!

report() { safe-accelerate report --last --job "$SLURM_JOB_ID" "$@"; }
report --exit-code
code=$?
reason=failed most=3
if report --json | grep -q '"kind": "preempted"'; then reason=preempted most=20; fi
if [ "$code" = 75 ] && echo $reason >> "$requeues" && [ "$(grep -c $reason "$requeues")" -le $most ]; then
    suspects=$(report --hosts | sed 's/\.[^,]*//g')  # less their domains
    before=$(squeue --noheader --job "$SLURM_JOB_ID" --format %x)
    trap '' TERM  # the requeue sends it, and Slurm changes only a job that is pending
    scontrol requeuehold "$SLURM_JOB_ID"
    [ -z "$suspects" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${before:+$before,}$suspects"
    scontrol release "$SLURM_JOB_ID"
fi
exit $((code ? code : 1))

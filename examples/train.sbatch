#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=1 --requeue --open-mode=append
# sbatch train.sbatch train.py --lr 1e-4
export SAFE_ACCELERATE_REPORT_DIR=${SAFE_ACCELERATE_REPORT_DIR:-$PWD/reports}  # where every node can write
head=$(scontrol show hostnames | head -n 1)

srun --kill-on-bad-exit=0 torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29400" --rdzv-id="$SLURM_JOB_ID" \
    -m safe_accelerate.run "$@" && exit 0

safe-accelerate report --last --job "$SLURM_JOB_ID" --exit-code
code=$?
if [ "$code" = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; then
    suspects=$(safe-accelerate report --last --job "$SLURM_JOB_ID" --hosts | sed 's/\.[^,]*//g')  # less their domains
    before=$(squeue --noheader --job "$SLURM_JOB_ID" --format %x)
    trap '' TERM  # the requeue sends it, and Slurm changes only a job that is pending
    scontrol requeuehold "$SLURM_JOB_ID"
    [ -z "$suspects" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${before:+$before,}$suspects"
    scontrol release "$SLURM_JOB_ID"
fi
exit $((code ? code : 1))

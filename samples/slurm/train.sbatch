#!/usr/bin/env bash
# Trains over as many time limits as it takes. Usage: sbatch train.sbatch PROGRAM [FLAG...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
LOCKSTEP_TOKEN=$(head -c 18 /dev/urandom | base64)
OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
export MASTER_ADDR MASTER_PORT LOCKSTEP_TOKEN OMP_NUM_THREADS

# scancel signals this shell too. It has to outlive the ranks, or Slurm may kill them before they have saved.
trap : TERM
# Whatever the cluster's defaults, a rank that exits must not end one that is still saving.
status=0
srun --cpus-per-task="$OMP_NUM_THREADS" --kill-on-bad-exit=0 --wait=0 "$@" --resume || status=$?

# 130 means stopped and saved. 143 means that SIGTERM ended a rank before or after its training: Slurm may send
# it twice. A job that has been cancelled is no longer RUNNING, and must not come back.
if ((status == 130 || status == 143)) &&
  [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

#!/bin/bash
# A run that survives time limits and preemption. Submit it from the checkout, with train.py's overrides:
#
#   sbatch --nodes=2 scripts/train.sbatch experiment=medium data.path=/shared/text
#
# Five minutes before the time limit SLURM sends SIGUSR1. The ranks save and exit with 138, this script requeues the
# job, and resume=auto takes it up again. RUN_DIR must be on a file system that all nodes share.
#
#SBATCH --job-name=capstan
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
run_dir=${RUN_DIR:-outputs/slurm-$SLURM_JOB_ID} # a requeued job keeps its id

# Preemption and scancel send SIGTERM to this shell too. Outlive it while the ranks save. SLURM itself requeues a
# preempted job, and a cancelled one should stay cancelled.
trap : TERM

srun --kill-on-bad-exit=1 "${PYTHON:-.venv/bin/python}" train.py \
    "trainer.devices=$SLURM_NTASKS_PER_NODE" "trainer.num_nodes=$SLURM_NNODES" \
    "run_dir='$run_dir'" resume=auto "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

#!/bin/bash
# A posetok command as a plain job array, without submitit. From the checkout:
#   sbatch --array=0-63 slurm/array.sbatch run --config configs/cluster.toml
# Each task takes its share. Submit it again, with any array size, to finish what is left.
# POSETOK names the command if it is neither in .venv nor on PATH.
#SBATCH --job-name=posetok-array
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=1G
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR2@10
#SBATCH --open-mode=append

set -u
PATH=$PWD/.venv/bin:$PATH

# One task's SLURM_JOB_ID is also the id of the whole array, so a task is named by its index.
this_task=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then this_task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

requeue() {
    if [ "${SLURM_RESTART_COUNT:-0}" -lt 10 ]; then scontrol requeue "$this_task"; fi
    exit 1
}
trap requeue USR2

# In the background, since bash runs a trap only between commands.
"${POSETOK:-posetok}" "$@" --executor local &
wait $!

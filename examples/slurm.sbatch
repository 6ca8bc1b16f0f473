#!/bin/sh
# sbatch --gpus-per-node=8 examples/slurm.sbatch --replica-size 8 train.py --lr 3e-4
#
# The arguments are those of `paft run`. Submit it from a folder that every node sees, and give the
# script's Job a checkpoint_dir there.
#
#SBATCH --nodes=2-4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
# A dead node does not end the job. srun needs this too.
#SBATCH --no-kill
# Two minutes before the time limit, paft finishes its step and stores it.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export PAFT_RUN="paft-runs/slurm-$SLURM_JOB_ID" BATCH_NODE="$SLURMD_NODENAME"

# This script dies with its node, while training goes on. So it is the tasks that requeue the job,
# and that give its nodes back if nothing else is left to.
task='
trap : USR1
trap exit TERM
paft run --run-dir "$PAFT_RUN" "$@"
code=$?
if paft status --json "$PAFT_RUN" | grep -q "\"state\": \"live\""; then
    :
elif [ $code = 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
elif held=$(squeue --noheader --jobs "$SLURM_JOB_ID" --nodelist "$BATCH_NODE") && [ -z "$held" ]; then
    scancel "$SLURM_JOB_ID"
fi
exit $code
'
srun --no-kill --kill-on-bad-exit=0 --wait=0 sh -c "$task" task "$@"

# srun's exit code is that of its worst task, which may be on a node that died.
paft status --json "$PAFT_RUN" | grep -q '"state": "done"'

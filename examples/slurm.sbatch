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

run=paft-runs/slurm-$SLURM_JOB_ID
srun --no-kill --kill-on-bad-exit=0 --wait=0 paft run --run-dir "$run" "$@"

# srun's exit code is that of its worst task, which may be on a node that died.
case $(paft status --json "$run") in
*'"state": "done"'*) exit 0 ;;
*'"state": "preempted"'*) scontrol requeue "$SLURM_JOB_ID" ;;
*) exit 1 ;;
esac

#!/bin/bash
# sbatch examples/slurm.sbatch. The run's folder and STEERLET_CACHE must be on a filesystem that all nodes share.
#SBATCH --job-name=steerlet
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=1 steerlet train --config paper/energy_cc_news --run_dir runs/cc-news \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" &
step=$!

# Only the warning of the time limit asks for a requeue. The exit code cannot tell: after a mistake on one rank, srun
# ends the others and reports 143 too. SLURM itself requeues a job that is preempted or loses a node.
warned=0
trap 'warned=1; kill -USR1 "$step"' USR1
wait "$step"
status=$?
if [ "$warned" -eq 1 ]; then
    wait "$step"  # The warning cut the first wait short.
    status=$?
    if [ "$status" -gt 128 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"

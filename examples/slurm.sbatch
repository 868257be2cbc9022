#!/bin/bash
# sbatch examples/slurm.sbatch. The run's folder and STEERLET_CACHE must be on a filesystem that all nodes share.
#SBATCH --job-name=steerlet
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=1 steerlet train --config paper/energy_cc_news --run_dir runs/cc-news \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 138 is SIGUSR1, the warning of the time limit. 143 is SIGTERM, with which srun ends the tasks that exit last.
if [ "$status" -eq 138 ] || [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

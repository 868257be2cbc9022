#!/bin/bash
# sbatch examples/two_nodes_and_a_server.sbatch CORPUS. Two nodes train an energy under FSDP, and a third samples its
# negatives with vLLM. The run's folder and STEERLET_CACHE must be on a filesystem that all nodes share.
#SBATCH --job-name=steerlet
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

lm=Qwen/Qwen3-8B-Base
sampler=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1)
STEERLET_SERVER_KEY=$(openssl rand -hex 16)
export STEERLET_SERVER_KEY

VLLM_API_KEY=$STEERLET_SERVER_KEY srun --nodes 1 --ntasks 1 --ntasks-per-node 1 --cpus-per-task 64 --nodelist "$sampler" \
    vllm serve "$lm" --data-parallel-size 8 --max-model-len 1024 --port 8000 &
server=$!

# Training waits for the server to start, for as long as its patience. Lightning looks for the first rank on the job's
# first node, which is why the server has the last.
srun --nodes 2 --ntasks 16 --exclude "$sampler" --kill-on-bad-exit=1 \
    steerlet train --config energy_8b --config fsdp --model.lm "$lm" --data.source "$1" --run_dir runs/energy-8b \
    --trainer.num_nodes 2 --trainer.devices 8 --negatives.server "http://$sampler:8000/v1" --negatives.patience 900 &
step=$!

# Ahead of the time limit the run saves and stops. The same command goes on from there.
trap 'kill -USR1 "$step"; wait "$step"' USR1
wait "$step"
status=$?
kill "$server"
exit "$status"

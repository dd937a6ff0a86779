#!/bin/bash
# Runs orchestrator on a Ray cluster that lasts as long as the allocation:
#   sbatch slurm.sbatch workload=gpt world_size=8,16 output=runs/a
#   sbatch slurm.sbatch tune -- python train.py
# It has run on one node with stand-ins for srun and scontrol, and never under Slurm.
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-6379}
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
# Before Ray 2.61, a token is checked only if the mode is set.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS=${nodes[0]}:$port

# Not `ray symmetric-run`, which exits 0 if Ray fails to start. Slurm ends these steps when this
# script returns, and the script itself runs on the first node.
srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" \
  ray start --head --port="$port" --include-dashboard=false --block &
for node in "${nodes[@]:1}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$RAY_ADDRESS" --block &
done

all_there="import ray; ray.init(); exit(len(ray.nodes()) < ${#nodes[@]})"
while ((SECONDS < 300)); do
  if timeout 60 python -c "$all_there" 2>/dev/null; then
    # In place of the shell, so that it gets the SIGTERM of the time limit and stops in order.
    exec orchestrator "$@"
  fi
  sleep 2
done
echo "not every node joined Ray at $RAY_ADDRESS" >&2
exit 1

#!/bin/bash
# One process a node. --out must be on a file system that all nodes share. After `memojax fetch`:
#   sbatch --nodes=4 --partition=... --account=... launch/several_nodes.sbatch --config=configs/paper.toml
#SBATCH --job-name=memojax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
export HF_HUB_OFFLINE="${HF_HUB_OFFLINE:-1}"
# From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 memojax run "$@"

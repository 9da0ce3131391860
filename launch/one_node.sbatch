#!/bin/bash
# One process drives the eight GPUs of one node. With the environment active, and after `memojax fetch`:
#   sbatch --partition=... --account=... launch/one_node.sbatch --config=configs/paper.toml
#SBATCH --job-name=memojax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
export HF_HUB_OFFLINE="${HF_HUB_OFFLINE:-1}"
# From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" memojax run "$@"

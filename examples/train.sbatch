#!/usr/bin/env bash
# Llama 7B on eight hosts. From the checkout: sbatch examples/train.sbatch DATA TOKENIZER JOB_FOLDER
#SBATCH --job-name=llama7b
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# Five minutes before the limit, every host saves and exits. Submit it again to go on.
#SBATCH --signal=TERM@300
set -euo pipefail

srun --label .venv/bin/te-praxis train --exp=Llama7B --data="$1" --tokenizer="$2" --job_log_dir="$3"

#!/bin/sh
# One job in a Slurm allocation, with a rank on each node: sbatch train.sbatch spec.yaml run
# Three minutes before the limit it saves a checkpoint and pauses. The same command then goes on from there.
#SBATCH --job-name=fusefleet
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@180

# With exec, the signal reaches the command and not this shell.
exec fusefleet train "${1:?give the spec}" --out "${2:?give the output folder}" --resume

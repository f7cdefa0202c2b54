//! How many allocations a job on Slurm may lose.

"""Where shards run: on this machine or on SLURM."""

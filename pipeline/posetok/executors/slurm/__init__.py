"""Runs shards on SLURM. Nothing else imports submitit."""

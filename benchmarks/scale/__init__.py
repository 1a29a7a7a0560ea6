"""Large corpora, long runs, memory, Slurm and kills."""

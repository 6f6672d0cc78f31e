"""Many jobs from one file, each an ordinary run, with a results file to go on from."""

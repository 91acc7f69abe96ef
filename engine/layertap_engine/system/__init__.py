"""What layertap needs of the machine: errors, notices, cores, GPUs, extras and files."""

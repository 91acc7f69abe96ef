"""What layertap needs from the machine: errors and notices, processors, GPUs, atomic writes and locks."""

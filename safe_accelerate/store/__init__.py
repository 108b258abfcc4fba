"""The job's c10d store, through which ranks talk: the process group itself may be what is broken."""

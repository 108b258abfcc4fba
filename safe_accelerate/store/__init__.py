"""Communication between ranks through the job's c10d store, since the process group itself may be what is broken."""

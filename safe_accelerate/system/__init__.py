"""The operating system and the interpreter: threads, signals, time, files and exit. Nothing here knows of torch."""

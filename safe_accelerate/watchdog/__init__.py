"""The watchdog thread, the failsafe that takes over if the watchdog fails, and the waits that rely on the watchdog."""

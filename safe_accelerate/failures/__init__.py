"""Makes one report, and runs the alerts, when a job fails through an error, a crash or a kill.

The alerts are the rescue checkpoint, the `on_failure` callbacks and the ON_FAILURE command. A rank whose script raises
reports the error itself, in `errors.py`. A rank that is killed or crashes cannot, so a monitor process reports for it.
`ddp_errors.py` and `out_of_memory.py` add the cause of those errors to the report, once the script has not caught them.

The path of a killed rank, from its death to the launcher's exit:

1. At start-up, `monitor.py` starts a shell, the monitor, which blocks reading a socket whose other end the rank holds.
   The rank keeps its step, its settings and the store's address in in-memory files that the shell has inherited.
2. The rank dies, and the kernel closes its end of the socket. The shell reads the rank's line in /proc, which has the
   exit status, and replaces itself with a Python process that runs `post_mortem.main`. If the launcher has already
   reaped the rank, the status comes from a pidfd, or is unknown.
3. `post_mortem.py` works out the cause from that status, faulthandler's output and the cgroup's count of OOM kills.
4. Through `exits.Peers.fail` it calls `fail` in `shutdown/failure.py`, which lets one process report for the job
   (`store/once.py`). That process collects the other ranks' exits and snapshots for up to 0.5 s (`exits.py`), saves and
   prints the report (`shutdown/reporting.py`), and puts the report in the store.
5. Each surviving rank's watchdog thread reads the report (`hangs/detector.py`) and calls `hear_of_failure` in
   `shutdown/policy.py`. That starts the rescue (`rescue/alone.py`) and then the callbacks (`shutdown/alerts.py`). A
   rank whose collective fails in the meantime waits for a diagnosis in `watchdog/backend_errors.py`.
6. In parallel with steps 3 to 5, the launcher sees the death and sends SIGTERM to the survivors (`system/sigterm.py`).
   A rank with no alerts dies at once, unless it is waiting for a diagnosis, which defers the signal for up to 8 s, and
   drops it if a stop has begun by then. A rank with rescue on catches the signal, and asks for a stop in
   `rescue/preemption.py`. Otherwise a rank with callbacks or a command holds the signal back, waits in `monitor.py` for
   the report and the alerts, and then sends itself a second SIGTERM. A survivor's own monitor also runs
   `post_mortem.main` once that signal is logged. It finds no failure, and sends the second SIGTERM if its rank cannot.
7. If it has made the report, the dead rank's monitor waits for the rescue's outcome (`shutdown/rescues.py`) and runs
   the ON_FAILURE command. The survivors on its host wait for the command (`pending_command.py`), because a container
   ends with its launcher.
8. If SIGTERM is deferred or never comes, the watchdogs find that a rank is gone and call `policy.stop_job`, which
   adopts the monitor's report. `shutdown/stop.py` carries the stop out. Unless the script catches the error of a stop
   that is not final, the process ends in `shutdown/cleanup.py`, with the code that the top-level `errors.py` gives.
9. The launcher exits once all its ranks have ended. We do not patch the launcher, so it chooses its own exit code.
"""

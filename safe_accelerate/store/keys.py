"""Every key that we put in the store. `{}` is filled in with `format`."""

# The store outlives an elastic restart, so the first two say which attempt is the current one.
ATTEMPT = "safe_accelerate/job"  # its id and size, and the last join request that rank 0 has answered
JOIN_REQUESTS = "safe_accelerate/join_requests"  # a count, by which each rank can tell a fresh answer
ALL_HAVE_JOINED = "safe_accelerate/all_have_joined"  # set once all ranks of any attempt have joined
PREFIX = "safe_accelerate/{}/"  # of all the keys below; by attempt

JOINED = "joined/{}"  # by rank
JOINED_COUNT = "joined"
ONCE = "once/{}"  # by topic; the rank that counts to 1 reports it
ALL_GATHER = "all_gather/{}/{}"  # by topic and part
SAVE = "save/{}/{}"  # by series of checkpoints and rank: how far that rank has come with its latest save
CHECKPOINTS_ON_DISK = (
    "checkpoints_on_disk/{}/{}"  # by occasion and rank: the complete ones that it has found at a restart
)
HAS_SAME_SEED = "has_same_seed/{}/{}"  # by load, and by the rank that answers for its own record
TENSORS = "tensors/{}/{}"  # by channel and number: what the first rank to reach a collective will send
TENSORS_ARE_NEW = "tensors/{}/{}/new"  # counts the ranks that have not sent such tensors before

SNAPSHOT_REQUEST = "snapshot_request"  # the one key that every rank polls; adding to it makes them read the next five
QUESTIONS = "questions"  # what the leader wants to know in addition to the snapshots
STACKS_REQUEST = "stacks_request"  # the snapshot request for which `status` wants all stacks
STOP_REQUEST = "stop_request"
FAILURE = "failure"  # the one report of a job that has failed
RANK0_EXIT_SNAPSHOT = "rank0_exit_snapshot"  # rank 0's last snapshot, if the store ends with that rank
SNAPSHOT = "snapshot/{}"  # by rank
QUERYING_GPU = "querying_gpu/{}"  # by rank; set while it asks CUDA something, which may block it
LEADER = "leader"  # the lease of the rank that collects the snapshots
MAY_LOSE_STORE = "may_lose_store"  # counts the ranks that have left, or have read rank 0's exit snapshot

# For a job that fails.
EXIT = "exit/{}"  # by rank: how it ended
HAS_STALLED = "has_stalled"  # set while the job would be reported as hung, were it ended from outside
ALERTS_RUNNING, ALERTS_DONE = "alerts_running", "alerts_done"

# Counts of ranks, during a stop.
HEARD, STOPPING, STOPPED, RAISED = "heard", "stopping", "stopped", "raised"
SAVED = "saved/{}"  # by rank
STILL_BUSY = "still_busy"  # grows while a rank saves or cleans up

# For a job whose script has ended and whose process has not.
STILL_RUNNING = "still_running"  # grows while some rank runs its script, or works after it
STUCK_EXIT = "stuck_exit/{}"  # by rank: what its exit waits for

# For a rescue.
NAMING = "naming"  # how the main rank's own saves name their checkpoints
# These three and RESCUE_STALLED also hold how many Ctrl-Cs the job has gone on after.
PREEMPTED = "preempted/{}"  # the row of the first rank to get the signal
EARLIEST_POINT = "earliest_point/{}"  # the safe point before which some rank can no longer stop
AT_POINT = "at_point/{}"  # by safe point; counts the ranks that wait there
OFFER = "offer/{}"  # by rank
RESCUER = "rescuer"  # the rank that saves alone, its pid namespace and its pid
RESCUE_SIGNS = "rescue_signs"  # grows while it saves
RESCUE_OUTCOME = "rescue_outcome"
RESCUE_STALLED = "rescue_stalled/{}"  # counts the ranks that have long made no progress since a SIGTERM
RESCUE_CUT_SHORT = "rescue_cut_short"  # the outcome of a rank that has left the joint save before its end
RESCUE_DOUBTS = "rescue_doubts/{}"  # by safe point; some rank's doubts about its state there
IS_OCCUPIED = "is_occupied/{}"  # by path; whether it held a checkpoint before the rescue
MAIN_RANKS_STATE = "main_ranks_state"  # its latest digests of the state that DDP does not keep equal

# For jobs that go on wrongly.
NONFINITE, NONFINITE_REPORT = "nonfinite", "nonfinite_report"  # the first finder's question, and what came of it
NONFINITE_ANSWER, NONFINITE_FINDERS = "nonfinite/{}", "nonfinite_finders"  # by rank; a count
NONFINITE_SAVE_AT = "nonfinite_save_at"  # the step of the latest save of non-finite weights
DRIFT_AT = "drift_at"  # a step at which the main rank asks all to compare
PACE, STRAGGLERS = "pace/{}", "stragglers"  # by rank; a count of warnings

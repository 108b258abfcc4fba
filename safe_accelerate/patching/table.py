"""Everything that the import changes in a process: each patch, each subscription to an event, and all the rest.

No function is patched twice. One that several features need is patched in `hooks/`, which emits an event.
"""

from typing import NamedTuple

from ..compat import patch_targets


class Patch:
    """A wrapper on one upstream function."""

    def __init__(
        self,
        guard: str,
        target: str,
        wrapper: str,
        versions: str,
        is_minor: bool = False,
        also: str = "",
        is_local: bool = False,
        only_while: str = "",
    ) -> None:
        self.guard = guard  # its patches go on and off together; the part before a dot is its name in DISABLE
        self.target = target  # module:attribute
        self.wrapper = wrapper  # module:function inside this package; takes a `Call`
        self.versions = versions  # of the package that holds the target
        self.is_minor = is_minor  # only `status()` says so if it is left out
        self.also = also  # a second feature that needs it
        # The function belongs to a module that the target imports, and only the target's calls change.
        self.is_local = is_local
        self.only_while = only_while  # one of the conditions below; at other times the call is only passed on
        self.module, _, self.attribute = target.partition(":")
        self.feature, self.package = guard.partition(".")[0], self.module.partition(".")[0]


class Subscription(NamedTuple):
    """A handler of one of the events in `runtime/events.py`."""

    feature: str  # its name in DISABLE; "job" is always on
    event: str
    handler: str  # module:function inside this package
    only_while: str = ""  # one of the conditions below, so that a step pays nothing for what is off or has finished


class Change(NamedTuple):
    """Something that we do to a process other than through a row of `PATCHES`. These rows only describe it."""

    file: str  # in this package, which makes the change
    what: str
    when: str


# `events.switch` turns a condition on and off.
SEVERAL_RANKS = "this process is one of several ranks"
RESCUE_ON = "rescue is on"
RNG_LOST = "a load has lost the RNG state, and no backward pass has followed"
NO_BACKWARD_YET = "rescue has not seen a backward pass yet"
NO_STEP_YET = "no optimizer has stepped since the start, or since the latest load"
SUPERVISED = "`supervise` has started this process"
NO_STEP_TOLD = "the supervisor has yet to hear of this rank's first step"
MEMORY_SAMPLE_DUE = "a second has passed since memory was last sampled, or it is rising"
RESUMING = "a checkpoint has been loaded, and the checks of its first steps are not over"
CHECKING_OPTIMIZERS = "the check for a stale optimizer has not decided"
CHECKING_ZERO_GRAD = "the check for discarded gradients has not decided"
CHECKING_CLIPPING = "a loss scaler is taking its first steps"
CHECKING_SAMPLES = "the first batches of a prepared loader have yet to be compared"
SCHEDULER_HAS_NOT_STEPPED = "a prepared scheduler has not been stepped yet"
A_LOAD_HAS_SKIPPED_WEIGHTS = "a load has skipped weights, and training has not begun since"

TORCH = ">=2.5,<3"
ACCELERATE = ">=0.32.1,<2"
TRANSFORMERS = ">=4.40,<6"
PEFT = ">=0.10,<1"
DIFFUSERS = ">=0.30,<2"

C10D = "torch.distributed.distributed_c10d"
ACCELERATOR = "accelerate.accelerator:Accelerator"
OPERATIONS = "accelerate.utils.operations"

# fmt: off
PATCHES: tuple[Patch, ...] = (
    # What all features rely on: who is in the job, and how far each rank has come.
    Patch("job", f"{C10D}:init_process_group", "hooks.c10d_guards:init_process_group", TORCH),
    Patch("job", f"{C10D}:new_group", "hooks.c10d_guards:new_group", TORCH),
    Patch("job", f"{C10D}:destroy_process_group", "hooks.c10d_guards:destroy_process_group", TORCH),
    Patch("job", f"{C10D}:barrier", "hooks.c10d_guards:barrier", TORCH),
    Patch("job", f"{C10D}:send", "hooks.c10d_guards:point_to_point", TORCH),
    Patch("job", f"{C10D}:recv", "hooks.c10d_guards:point_to_point", TORCH),
    Patch("job", f"{C10D}:isend", "hooks.c10d_guards:point_to_point", TORCH),
    Patch("job", f"{C10D}:irecv", "hooks.c10d_guards:point_to_point", TORCH),
    Patch("job", f"{C10D}:monitored_barrier", "hooks.c10d_guards:point_to_point", TORCH),
    Patch("job", "torch.cuda.graphs:CUDAGraph.capture_begin", "hooks.c10d_guards:capture_begin", TORCH),
    Patch("job", "torch.cuda.graphs:CUDAGraph.capture_end", "hooks.c10d_guards:capture_end", TORCH),
    Patch("job.spawn", patch_targets.SPAWNED_RANK, "hooks.c10d_guards:spawned_rank", TORCH),
    Patch("job.split_group", f"{C10D}:split_group", "hooks.c10d_guards:split_group", TORCH),
    Patch("job.ddp", patch_targets.DDP_SET_UP, "hooks.c10d_guards:ddp_set_up", TORCH),
    Patch("job.backward", f"{ACCELERATOR}.backward", "hooks.accelerate_guards:backward", ACCELERATE),
    Patch("job.backward", "accelerate.optimizer:AcceleratedOptimizer.step", "hooks.accelerate_guards:step", ACCELERATE),
    # Named as an attribute, so that only the alias that `step` calls is replaced.
    Patch("job.lomo", "accelerate:optimizer.is_lomo_available", "hooks.accelerate_guards:is_lomo_available", ACCELERATE, is_minor=True),
    Patch("job.launch", "accelerate.state:PartialState.set_device", "hooks.accelerate_guards:set_device", ACCELERATE),
    Patch("job.launch", f"{ACCELERATOR}.prepare", "hooks.accelerate_guards:prepare", ACCELERATE),
    Patch("job.fetch", "accelerate.data_loader:DataLoaderShard.__iter__", "hooks.loader_guards:prepared_iter", ACCELERATE),
    Patch("job.fetch", "accelerate.data_loader:DataLoaderDispatcher.__iter__", "hooks.loader_guards:prepared_iter", ACCELERATE),
    Patch("job.fetch", "torch.utils.data.dataloader:DataLoader.__iter__", "hooks.loader_guards:plain_iter", TORCH),
    Patch("job.fetch", patch_targets.LOADER_NEXT, "hooks.loader_guards:plain_next", TORCH),
    Patch("job.fetch", patch_targets.LOADER_NEXT_INDEX, "hooks.loader_guards:next_index", TORCH),
    Patch("job.trainer", "transformers.trainer:Trainer.train", "hooks.accelerate_guards:train", TRANSFORMERS),
    # Hangs.
    Patch("hangs", f"{ACCELERATOR}.__init__", "hooks.accelerate_guards:accelerator_init", ACCELERATE, also="checkpoints"),
    Patch("hangs.autograd", patch_targets.AUTOGRAD_ENGINE, "hangs.rank_waits:autograd_engine", TORCH),
    Patch("hangs.errors", patch_targets.FAILED_COLLECTIVE, "hooks.c10d_guards:failed_collective", TORCH),
    Patch("hangs.operations", f"{OPERATIONS}:gather", "hangs.shape_check:gather", ACCELERATE),
    Patch("hangs.operations", f"{OPERATIONS}:reduce", "hangs.shape_check:reduce", ACCELERATE),
    Patch("hangs.operations", f"{OPERATIONS}:broadcast", "hangs.shape_check:broadcast", ACCELERATE),
    Patch("hangs.buffers", patch_targets.DDP_SEND_BUFFERS, "hangs.shape_check:ddp_buffers", TORCH),
    Patch("hangs.fsdp", patch_targets.FSDP_ALL_GATHER, "hangs.shape_check:fsdp_all_gather", ">=2.9,<3", is_minor=True),
    Patch("hangs.workers", patch_targets.LOADER_WORKER, "hooks.loader_guards:worker_loop", TORCH, also="job"),
    Patch("hangs.history", "accelerate.utils.memory:should_reduce_batch_size", "hooks.accelerate_guards:should_reduce_batch_size", ACCELERATE, also="job"),
    Patch("hangs.history", f"{ACCELERATOR}.load_state", "hooks.accelerate_guards:load_state", ACCELERATE, also="job"),
    Patch("hangs.history", "accelerate.data_loader:skip_first_batches", "hooks.accelerate_guards:skip_first_batches", ACCELERATE, also="job"),
    Patch("hangs.trainer", patch_targets.TRAINER_RESUMES, "hooks.accelerate_guards:load_trainer_state", TRANSFORMERS, also="job"),
    Patch("hangs.saving", "accelerate.utils.other:save", "hooks.accelerate_guards:save", ACCELERATE, also="job"),
    Patch("hangs.saving", f"{ACCELERATOR}.save_state", "hooks.accelerate_guards:save_state", ACCELERATE, also="job"),
    Patch("hangs.saving", f"{ACCELERATOR}.save_model", "hooks.accelerate_guards:save", ACCELERATE, also="job"),
    Patch("hangs.transformers", "transformers.modeling_utils:PreTrainedModel.save_pretrained", "hooks.accelerate_guards:save", TRANSFORMERS, also="job"),
    Patch("hangs.diffusers", "diffusers.models.modeling_utils:ModelMixin.save_pretrained", "hooks.accelerate_guards:save", DIFFUSERS, also="job"),
    # Checkpoints.
    Patch("checkpoints.torch", "torch.serialization:save", "hooks.accelerate_guards:torch_save", TORCH, also="resume"),
    Patch("checkpoints.safetensors", "safetensors.torch:save_file", "checkpoints.writers:save_file", ">=0.4,<2"),
    Patch("checkpoints.dcp", patch_targets.DCP_OPENS_FILE, "checkpoints.writers:create_stream", TORCH),
    Patch("checkpoints.rotation", "accelerate.accelerator:shutil.rmtree", "checkpoints.rotation:rmtree", ACCELERATE, is_local=True),
    # Trainer's rotation has moved from the first of these modules to the second.
    Patch("checkpoints.trainer", "transformers.trainer:shutil.rmtree", "checkpoints.rotation:rmtree", TRANSFORMERS, is_local=True),
    Patch("checkpoints.trainer_rotation", "transformers.trainer_utils:shutil.rmtree", "checkpoints.rotation:rmtree", TRANSFORMERS, is_minor=True, is_local=True),
    Patch("checkpoints.trainer", "transformers.trainer_utils:get_last_checkpoint", "checkpoints.resuming:get_last_checkpoint", TRANSFORMERS),
    Patch("checkpoints.trainer", "transformers.training_args:TrainingArguments.__post_init__", "checkpoints.resuming:training_arguments", TRANSFORMERS),
    Patch("checkpoints.trainer", patch_targets.TRAINER_SAVES, "hooks.accelerate_guards:save", TRANSFORMERS, also="job"),
    Patch("checkpoints.peft", "peft.peft_model:PeftModel.save_pretrained", "hooks.accelerate_guards:save", PEFT),
    Patch("checkpoints.names", "torch.nn.modules.module:Module.load_state_dict", "checkpoints.wrapper_names:load_state_dict", TORCH),
    # Checks.
    Patch("seed", "accelerate.utils.random:set_seed", "checks.seeds:set_seed", ACCELERATE),
    Patch("seed.transformers", "transformers.trainer_utils:set_seed", "checks.seeds:set_seed", TRANSFORMERS),
    Patch("seed.diffusers", "diffusers.training_utils:set_seed", "checks.seeds:set_seed", DIFFUSERS),
    Patch("model", patch_targets.DDP_VERIFY_SHAPES, "checks.models:verify_shapes", TORCH),
    Patch("drift", "torch.nn.parallel.distributed:DistributedDataParallel.no_sync", "checks.drift.replicas:no_sync", TORCH),
    Patch("drift.local_sgd", "accelerate.local_sgd:LocalSGD.__enter__", "checks.drift.replicas:local_sgd", ACCELERATE),
    Patch("data", "accelerate.data_loader:prepare_data_loader", "checks.data.datasets:prepare_data_loader", ACCELERATE),
    Patch("data.shares", "accelerate.data_loader:BatchSamplerShard.__iter__", "checks.data.indices:share_out", ACCELERATE, is_minor=True),
    Patch("nonfinite", f"{ACCELERATOR}.clip_grad_norm_", "hooks.accelerate_guards:clip_grad_norm", ACCELERATE),
    Patch("straggler.fsdp", patch_targets.FSDP_WAIT, "timing.meter:wait_for_shards", ">=2.6,<3", is_minor=True),
    Patch("training", patch_targets.OPTIMIZER_IS_MADE, "checks.training.common:note_optimizer", TORCH),
    Patch("training", "torch.optim.optimizer:Optimizer.zero_grad", "checks.training.cleared_gradients:zero_grad", TORCH, only_while=CHECKING_ZERO_GRAD),
    Patch("training", "torch.nn.modules.module:Module.zero_grad", "checks.training.cleared_gradients:zero_grad", TORCH, only_while=CHECKING_ZERO_GRAD),
    Patch("training.scaler", patch_targets.SCALER_IS_FIRST_USED, "checks.training.scaled_clipping:start", TORCH),
    Patch("training.scaler", "torch.amp.grad_scaler:GradScaler.step", "checks.training.scaled_clipping:step", TORCH, only_while=CHECKING_CLIPPING),
    Patch("training.scaler", "torch.nn.utils.clip_grad:clip_grad_value_", "checks.training.scaled_clipping:clip_by_value", TORCH, only_while=CHECKING_CLIPPING),
    Patch("training.norm", patch_targets.CLIPS_BY_NORM, "checks.training.scaled_clipping:clip_by_norm", ">=2.6,<3", is_minor=True, only_while=CHECKING_CLIPPING),
    Patch("training.schedule", "accelerate.scheduler:AcceleratedScheduler.step", "checks.training.fast_schedule:step", ACCELERATE, only_while=SCHEDULER_HAS_NOT_STEPPED),
    # Resuming.
    Patch("resume", "accelerate.data_loader:DataLoaderShard.set_epoch", "resume.guards:set_epoch", ACCELERATE),
    Patch("resume", "accelerate.data_loader:DataLoaderDispatcher.set_epoch", "resume.guards:set_epoch", ACCELERATE),
    Patch("resume.trainer", patch_targets.TRAINER_LOADS_RNG, "resume.guards:load_trainer_rng", TRANSFORMERS),
    Patch("resume.schedulers", patch_targets.SCHEDULER_IS_MADE, "resume.schedulers:note_new", TORCH),
    Patch("resume.torchdata", patch_targets.STATEFUL_LOADER_WORKER, "hooks.loader_guards:worker_loop", ">=0.8,<1", is_minor=True, also="job"),
    # Broken links.
    Patch("transport", patch_targets.DDP_SEND_WEIGHTS, "links.hooks:send_weights", TORCH),
    # Split models.
    Patch("device_map", "accelerate.hooks:attach_align_device_hook", "device_map.install:attach_align_device_hook", ACCELERATE),
    Patch("device_map", "accelerate.hooks:add_hook_to_module", "device_map.install:add_hook_to_module", ACCELERATE),
    Patch("device_map", "accelerate.hooks:remove_hook_from_module", "device_map.install:remove_hook_from_module", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:dispatch_model", "device_map.install:dispatch_model", ACCELERATE),
    Patch("device_map", "accelerate.utils.modeling:load_checkpoint_in_model", "device_map.install:load_checkpoint_in_model", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:cpu_offload", "device_map.install:offload", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:disk_offload", "device_map.install:offload", ACCELERATE),
    Patch("device_map.checkpoint", patch_targets.CHECKPOINT, "device_map.torch_hooks:checkpoint", TORCH),
    Patch("device_map.checkpoint", "torch.utils.checkpoint:CheckpointFunction.forward", "device_map.torch_hooks:reentrant_checkpoint", TORCH),
    Patch("device_map.compile", patch_targets.TRACED_OPERATION, "device_map.torch_hooks:traced_operation", TORCH),
    Patch("device_map.script", patch_targets.SCRIPTED_MODULE, "device_map.torch_hooks:script", TORCH),
    Patch("device_map.diffusers", patch_targets.DIFFUSERS_NO_SPLIT, "device_map.install:diffusers_no_split_modules", DIFFUSERS),
    Patch("device_map.peft", "peft.peft_model:PeftModel.__init__", "device_map.install:peft_model", PEFT),
    Patch("device_map.transformers", patch_targets.TRANSFORMERS_DEVICE_MAP, "device_map.install:transformers_device_map", ">=4.52,<6"),
)

SUBSCRIPTIONS: tuple[Subscription, ...] = (
    Subscription("failures", "error", "failures.reserve:release"),  # The other handlers may need the memory.
    Subscription("job", "init", "supervise.rank:read_settings_again", SUPERVISED),
    Subscription("job", "launch", "supervise.rank:read_settings_again", SUPERVISED),
    # The final checks come first, before the other ranks learn that this rank has left.
    Subscription("nonfinite", "leave", "checks.nonfinite.check:on_leave"),
    Subscription("data", "leave", "checks.data.indices:on_leave"),
    Subscription("training", "leave", "checks.training.fast_schedule:on_leave"),
    Subscription("drift", "leave", "checks.drift.replicas:on_leave"),
    Subscription("checkpoints", "leave", "checkpoints.wrapper_names:judge", A_LOAD_HAS_SKIPPED_WEIGHTS),
    Subscription("checkpoints", "leave", "checkpoints.running:on_leave"),
    Subscription("checkpoints", "train", "checkpoints.auto_resume:on_train"),
    Subscription("checkpoints", "train", "checkpoints.resuming:on_train"),
    Subscription("nonfinite", "error", "checks.nonfinite.check:on_error"),
    Subscription("training", "error", "checks.training.stale_optimizer:on_error"),
    # The watchdog also times `set_seed` and answers `status`, so it runs with hangs disabled.
    Subscription("job", "tick", "hangs.detector:on_tick"),
    Subscription("job", "check_in", "hangs.detector:on_check_in"),
    Subscription("job", "leave", "hangs.detector:on_leave"),
    Subscription("job", "groups_changed", "hangs.nccl_hooks:on_groups_changed"),
    Subscription("hangs", "worker", "hangs.workers:on_worker"),
    Subscription("job", "shut_down", "hangs.stuck_exit:on_shut_down"),
    # Rescue. While it is on, torch's optimizers have two hooks, and SIGTERM has a handler.
    Subscription("job", "train", "rescue.guards:on_train"),
    Subscription("job", "before_backward", "rescue.guards:on_first_backward", NO_BACKWARD_YET),
    Subscription("job", "fetch", "rescue.guards:on_fetch", RESCUE_ON),
    Subscription("job", "fetched", "rescue.guards:on_fetched", RESCUE_ON),
    Subscription("job", "before_backward", "rescue.guards:on_before_backward", RESCUE_ON),
    Subscription("job", "after_step", "rescue.guards:on_after_step", RESCUE_ON),
    Subscription("job", "accelerator", "rescue.guards:on_accelerator"),
    Subscription("job", "saved", "rescue.guards:on_saved", RESCUE_ON),
    Subscription("job", "worker", "rescue.guards:on_worker"),
    Subscription("job", "tick", "rescue.guards:on_tick"),
    Subscription("job", "shut_down", "rescue.guards:on_shut_down"),
    Subscription("job", "rescue", "rescue.guards:on_rescue"),
    Subscription("job", "before_save", "rescue.guards:on_before_save", RESCUE_ON),
    # During a rescue's own save, that thread's calls to delete or replace a checkpoint are guarded.
    Subscription("job", "rescue_save", "checkpoints.rescued:on_rescue_save"),
    Subscription("job", "save", "checkpoints.guards:on_save_in_a_rescue", RESCUE_ON),
    # Resuming. It comes before the checkpoints, whose handlers make the load and the write.
    Subscription("resume", "prepared", "resume.guards:on_prepared"),
    Subscription("resume", "skip", "resume.guards:on_skip"),
    Subscription("resume", "epoch", "resume.guards:on_epoch"),
    Subscription("resume", "epoch_end", "resume.guards:on_epoch_end"),
    Subscription("resume", "shuffle", "resume.recorder:on_shuffle"),
    Subscription("resume", "worker", "resume.workers:on_worker"),
    Subscription("resume", "write", "resume.saving:on_write"),
    Subscription("resume", "load", "resume.guards:on_before_load"),
    Subscription("resume", "loaded", "resume.guards:on_state_loaded"),
    Subscription("resume", "trainer_resume", "resume.guards:on_trainer_resume"),
    Subscription("resume", "step", "resume.guards:on_first_step", NO_STEP_YET),
    Subscription("resume", "before_backward", "resume.guards:on_before_backward", RESUMING),
    Subscription("resume", "after_step", "resume.guards:on_after_step", RESUMING),
    Subscription("job", "loaded", "rescue.guards:on_loaded", RESCUE_ON),  # It needs the step that the record gives.
    # Checkpoints.
    Subscription("checkpoints", "accelerator", "checkpoints.resuming:on_accelerator"),
    Subscription("checkpoints", "prepared", "checkpoints.resuming:on_prepared"),
    Subscription("checkpoints", "save", "checkpoints.wrapper_names:on_save"),
    Subscription("checkpoints", "before_backward", "checkpoints.wrapper_names:on_before_backward", A_LOAD_HAS_SKIPPED_WEIGHTS),
    Subscription("checkpoints", "shut_down", "checkpoints.wrapper_names:judge", A_LOAD_HAS_SKIPPED_WEIGHTS),
    Subscription("checkpoints", "save", "checkpoints.guards:on_save"),
    Subscription("checkpoints", "load", "checkpoints.loading:on_load"),
    Subscription("checkpoints", "trainer_resume", "checkpoints.loading:on_trainer_resume"),
    Subscription("checkpoints", "before_backward", "checkpoints.loading:on_before_backward", RNG_LOST),
    Subscription("checkpoints", "trained", "checkpoints.auto_resume:on_trained"),
    Subscription("checkpoints", "write", "checkpoints.auto_resume:on_write"),
    Subscription("checkpoints", "write", "checkpoints.writers:on_write"),
    Subscription("checkpoints", "error", "checkpoints.loading:on_error"),
    Subscription("checkpoints", "nonfinite_weights", "checkpoints.finite:on_nonfinite_weights"),
    Subscription("checkpoints", "shut_down", "checkpoints.running:on_shut_down"),
    # Failures. While a monitor runs, `os._exit` is wrapped too.
    Subscription("failures", "error", "failures.errors:on_error"),
    Subscription("failures", "launch", "failures.monitor:on_launch"),
    Subscription("failures", "groups_changed", "failures.monitor:start"),
    Subscription("job", "tick", "failures.monitor:on_tick"),
    Subscription("job", "check_in", "failures.monitor:on_tick"),
    Subscription("job", "shut_down", "failures.monitor:on_shut_down"),
    Subscription("failures", "ddp", "failures.ddp_errors:on_ddp"),
    Subscription("failures", "accelerator", "failures.holdings:on_accelerator"),
    Subscription("failures", "accelerator", "failures.reserve:on_accelerator"),
    Subscription("failures", "shut_down", "failures.reserve:release"),
    Subscription("failures", "prepared", "failures.memory_samples:on_prepared"),
    Subscription("failures", "tick", "failures.memory_samples:on_tick"),
    Subscription("failures", "fetched", "failures.memory_samples:on_fetched"),
    Subscription("failures", "after_step", "failures.memory_samples:on_after_step", MEMORY_SAMPLE_DUE),
    # Messages to `supervise`.
    Subscription("job", "launch", "supervise.rank:on_launch", SUPERVISED),
    Subscription("job", "groups_changed", "supervise.rank:on_launch", SUPERVISED),
    Subscription("job", "after_step", "supervise.rank:on_first_step", NO_STEP_TOLD),
    Subscription("job", "tick", "supervise.rank:on_tick", SUPERVISED),
    Subscription("job", "shut_down", "supervise.rank:on_shut_down", SUPERVISED),
    # Checks.
    Subscription("job", "launch", "checks.launch:on_launch"),
    Subscription("seed", "prepare", "checks.seeds:on_prepare"),
    Subscription("seed", "barrier", "checks.seeds:on_barrier"),
    Subscription("drift", "ddp", "checks.drift.replicas:on_ddp"),
    Subscription("drift", "backward", "checks.drift.replicas:on_backward"),
    Subscription("drift", "step", "checks.drift.replicas:on_step"),
    Subscription("drift", "before_save", "checks.drift.replicas:on_before_save"),
    Subscription("drift", "loaded", "checks.drift.replicas:on_loaded"),
    Subscription("drift", "train", "checks.drift.replicas:on_train"),
    Subscription("drift", "trained", "checks.drift.replicas:on_trained"),
    Subscription("drift", "asked", "checks.drift.replicas:on_asked"),
    Subscription("data", "fetch", "checks.data.indices:on_fetch", SEVERAL_RANKS),
    Subscription("data", "fetched", "checks.data.indices:on_fetched", SEVERAL_RANKS),
    Subscription("data", "before_backward", "checks.data.indices:on_before_backward", SEVERAL_RANKS),
    Subscription("data", "prepared", "checks.data.generated:on_prepared"),
    Subscription("data", "fetched", "checks.data.generated:on_fetched", CHECKING_SAMPLES),
    Subscription("data", "before_backward", "checks.data.generated:on_before_backward", CHECKING_SAMPLES),
    Subscription("training", "prepared", "checks.training.stale_optimizer:on_prepared"),
    Subscription("training", "after_backward", "checks.training.stale_optimizer:on_after_backward", CHECKING_OPTIMIZERS),
    Subscription("training", "sampled_step", "checks.training.stale_optimizer:on_sampled_step"),
    Subscription("training", "prepared", "checks.training.cleared_gradients:on_prepared"),
    Subscription("training", "after_backward", "checks.training.cleared_gradients:on_after_backward", CHECKING_ZERO_GRAD),
    Subscription("training", "after_step", "checks.training.cleared_gradients:on_after_step", CHECKING_ZERO_GRAD),
    Subscription("training", "prepared", "checks.training.fast_schedule:on_prepared"),
    Subscription("training", "sampled_step", "checks.training.fast_schedule:on_sampled_step"),
    Subscription("nonfinite", "prepared", "checks.nonfinite.check:on_prepared"),
    Subscription("nonfinite", "fetched", "checks.nonfinite.check:on_fetched"),
    Subscription("nonfinite", "before_backward", "checks.nonfinite.check:on_before_backward"),
    Subscription("nonfinite", "clip", "checks.nonfinite.check:on_clip"),
    Subscription("nonfinite", "after_step", "checks.nonfinite.check:on_after_step"),
    Subscription("nonfinite", "before_save", "checks.nonfinite.check:on_before_save"),
    Subscription("nonfinite", "loaded", "checks.nonfinite.check:on_loaded"),
    Subscription("nonfinite", "trained", "checks.nonfinite.check:on_trained"),
    Subscription("nonfinite", "asked", "checks.nonfinite.check:on_asked"),
    Subscription("nonfinite", "shut_down", "checks.nonfinite.check:on_shut_down"),
    Subscription("nonfinite", "tick", "checks.nonfinite.inquiry:on_tick"),
    # Timing. It comes last, so that it marks the end of a step after the checks' own work.
    Subscription("straggler", "fetch", "timing.meter:on_fetch", SEVERAL_RANKS),
    Subscription("straggler", "fetched", "timing.meter:on_fetched", SEVERAL_RANKS),
    Subscription("straggler", "before_backward", "timing.meter:on_before_backward", SEVERAL_RANKS),
    Subscription("straggler", "backward", "timing.meter:on_backward"),
    Subscription("straggler", "after_step", "timing.meter:on_after_step", SEVERAL_RANKS),
    Subscription("straggler", "shut_down", "timing.meter:on_shut_down"),
    # Broken links, and this machine's known faults.
    Subscription("hangs", "init", "links.hooks:name_faults_if_stuck"),
    Subscription("job", "stopping", "links.hooks:add_known_faults"),
    Subscription("transport", "init", "links.hooks:choose_transport"),
    Subscription("transport", "launch", "links.hooks:tell_accelerate_the_backend"),
)

OTHER_CHANGES: tuple[Change, ...] = (
    # In every job.
    Change("patching/installer.py", "wrapt's import hook is put on sys.meta_path. Aliases of patched functions are rebound in all modules", "from the import"),
    Change("system/background.py", "Threads that `threading` does not list: the watchdog, its failsafe, and short ones for work that may block", "from the first guarded call"),
    Change("system/interpreter.py", "Exit handlers, in atexit, threading and multiprocessing", "from the first guarded call"),
    Change("system/interpreter.py", "os._exit is wrapped, so that it does not look like a kill", "while the rank has a monitor"),
    Change("failures/monitor.py", "One `sh` process, the monitor, which is not the rank's child", "from Accelerator() or the process group's start"),
    Change("failures/reserve.py", "32 MiB of address space, and no RAM, are set aside for the report of an error", "from Accelerator()"),
    Change("compat/cuda_allocator.py", "An observer in torch's CUDA allocator notes the figures when memory runs out", "from Accelerator(), once the script has started CUDA"),
    Change("system/signal_log.py", "faulthandler logs crashes, SIGTERM and SIGHUP, and the signal wakeup descriptor is set, where nobody else has taken them", "while the rank has a monitor"),
    Change("system/sigterm.py", "SIGTERM is held, deferred or caught. SIGUSR1 and SIGINT are caught with it", "as that file's table says"),
    Change("system/signals.py", "Python's signal handlers are deferred", "during a wait of ours for other ranks"),
    Change("system/signals.py", "A kernel timer, and faulthandler on SIGALRM", "during set_seed, and with TIMEOUT during backward"),
    Change("compat/flight_recorder.py", "The variable that turns torch's flight recorder on is set", "before the process group starts"),
    Change("compat/flight_recorder.py", "torch.__getattr__ is replaced, so that nothing is imported", "while the recorder is dumped"),
    Change("runtime/groups.py", "The timeouts of process groups are lengthened", "while the watchdog enforces the script's own"),
    Change("watchdog/timeouts.py", "The timeout of their store is lengthened", "while the watchdog enforces the script's own"),
    Change("compat/call_log.py", "Hooks on a process group record its calls", "on nccl2, or with several NCCL groups"),
    Change("hangs/nccl_hooks.py", "An abort hook holds NCCL's abort back until the report is made", "on nccl2"),
    Change("hangs/workers.py", "A thread that `threading` does not list writes the stacks to a file in memory", "in a loader's workers, and in the forked workers of a pool"),
    Change("hooks/loader_guards.py", "The iterator inside a prepared loader gets a subclass with torch's own methods", "while a resumed script passes over thousands of batches"),
    Change("hooks/loader_guards.py", "An attribute on each of torch's loader iterators holds its indices", "from its first batch"),
    Change("resume/saving.py", "One key is added to each RNG file", "in every checkpoint"),
    Change("resume/workers.py", "torch's fetchers are wrapped, and a file in memory holds the latest RNG states", "in a loader's workers"),
    Change("resume/replay.py", "The RNG states, a loader's generators and epoch, and the order of its batches are set", "in the first epoch after a load"),
    Change("resume/buckets.py", "A forward hook on a DDP model makes one backward pass of zeros", "once after a load, on three or more ranks"),
    Change("checkpoints/loading.py", "The `info` method of one of accelerate's loggers is wrapped", "during load_state"),
    Change("checks/nonfinite/check.py", "A hook on one early gradient", "under DDP"),
    Change("checks/data/indices.py", "A global forward hook", "for two forward passes, if a loader is not prepared"),
    Change("checks/drift/replicas.py", "A global forward hook", "for one forward pass, if gradients were not averaged"),
    Change("checks/training/stale_optimizer.py", "A hook on an optimizer", "for three steps, if it seems to hold the wrong tensors"),
    Change("timing/meter.py", "A hook on the loss's node, and CUDA events", "in the steps that are timed, on several GPUs"),
    Change("timing/buckets.py", "Hooks on the gradients that complete DDP's buckets", "on nccl2"),
    Change("log.py", "An exit handler waits for our last message", "from the import"),
    Change("failures/early.py", "An exit handler reports an error from before Accelerator()", "with ON_FAILURE, ON_REPORT or `supervise`"),
    Change("failures/early.py", "ArgumentParser.error is wrapped", "under `supervise`"),
    Change("checkpoints/auto_resume.py", "One more key is added to Trainer's RNG files, and train() is given a checkpoint", "with RESUME or RESCUE"),
    # For broken links.
    Change("links/probe.py", "Child processes test the links between GPUs", "before NCCL starts, unless the result is cached"),
    Change("links/startup.py", "NCCL's variables are set", "if the probe has found a workaround"),
    Change("links/weights.py", "An exit handler ends the gloo group that has carried the initial weights", "if that workaround is used"),
    # For split models.
    Change("device_map/install.py", "The model's hooks, its calls and its ways to move are wrapped", "for a model with a device_map or offloading"),
    Change("device_map/entry_points.py", "Its other methods, such as generate, are wrapped", "for the same models"),
    Change("device_map/placement.py", "Attributes on its modules hold where each belongs", "for the same models"),
    Change("device_map/backward.py", "The setup_context of an autograd.Function class is wrapped", "once that function has run in such a model"),
    Change("device_map/single_device.py", "Forward hooks on the model", "if its device_map names one device"),
    Change("device_map/disk_weights.py", "Weights that upstream has left on disk against the device_map are loaded", "as the model is loaded"),
    Change("device_map/offload.py", "A hook on an offloaded weight's gradient", "during a call that needs gradients"),
    Change("device_map/lost_gradients.py", "A global hook on optimizers", "once such a gradient has been dropped"),
    Change("compat/torch_internals.py", "A kernel for aten::copy_ sends copies between two GPUs through the host", "if direct ones corrupt data"),
    # While rescue is on.
    Change("rescue/guards.py", "Two global hooks on optimizers", "from then on"),
    Change("rescue/gpu.py", "Eight streams are taken from torch's pool", "after the first step on a GPU"),
    Change("system/sigterm_in_workers.py", "multiprocessing's starts of a process are wrapped, and a second fork server may run", "from then on"),
    Change("system/sigterm_in_workers.py", "SIGTERM is blocked and waited for by a thread, and subprocess.Popen.__init__ is wrapped", "in a loader's workers"),
    # Once the job has failed. What a rescue replaces is replaced only for its own thread.
    Change("rescue/script.py", "torch.save and a stateful loader's state_dict are replaced", "during a rescue's save"),
    Change("checkpoints/rescued.py", "shutil.rmtree, os.remove, os.unlink, os.rename, os.replace and torch.save are replaced", "during a rescue's save"),
    Change("checkpoints/rescued.py", "An audit hook sees which files a rescue's save opens", "from that save on"),
    Change("rescue/as_main.py", "accelerate's rank and size, and torch.distributed's collectives, are replaced", "while a rank saves alone"),
    Change("rescue/gpu.py", "torch.cuda.synchronize and torch.cuda.empty_cache are replaced", "while a rank saves alone"),
    Change("system/gil_guard.py", "A child process kills the rank if it freezes", "during a rescue"),
    Change("shutdown/alerts.py", "A global hook on optimizers holds their steps", "from the first on_failure callback"),
    Change("shutdown/reporting.py", "A child process runs the ON_FAILURE or ON_REPORT command", "after a report"),
    Change("shutdown/cleanup.py", "Callbacks and exit handlers run on a side thread. Open files are flushed, and children terminated", "as the job is stopped"),
    Change("system/interpreter.py", "sys.excepthook is wrapped, so that our error prints no misleading traceback", "if another rank has failed"),
)
# fmt: on

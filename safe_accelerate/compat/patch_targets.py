"""The private functions that we patch, and their arguments. If one is gone, `status()` says that its guard is off."""

_DDP = "torch.nn.parallel.distributed"

AUTOGRAD_ENGINE = "torch.autograd.graph:_engine_run_backward"
FAILED_COLLECTIVE = "torch.distributed.c10d_logger:_get_msg_dict"  # called whenever a collective raises
DDP_VERIFY_SHAPES = f"{_DDP}:_verify_param_shape_across_processes"
DDP_SEND_WEIGHTS = f"{_DDP}:_sync_module_states"
SEND_WEIGHTS_ARGUMENTS = "module", "process_group", "src", "broadcast_buffers"
WEIGHTS_TO_SKIP = "params_and_buffers_to_ignore"
DDP_SET_UP = f"{_DDP}:DistributedDataParallel._ddp_init_helper"
DDP_SEND_BUFFERS = f"{_DDP}:DistributedDataParallel._distributed_broadcast_coalesced"
FSDP_ALL_GATHER = "torch.distributed.fsdp._fully_shard._fsdp_collectives:DefaultAllGather.__call__"
FSDP_SHARD_AND_GROUP = "input_tensor", "group"
SPAWNED_RANK, SPAWNED_FUNCTION = "torch.multiprocessing.spawn:_wrap", "fn"
LOADER_WORKER = "torch.utils.data._utils.worker:_worker_loop"
LOADER_NEXT = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
LOADER_NEXT_INDEX = "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index"
FSDP_WAIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.wait_for_unshard"
CHECKPOINT = "torch.utils.checkpoint:_CheckpointFrame.__init__"
CHECKPOINTED_FUNCTION = "recompute_fn"  # an argument of CHECKPOINT
TRACED_OPERATION = "torch._dynamo.utils:get_fake_value"
TRACED_NODE, TRACER = "node", "tx"
SCRIPTED_MODULE = "torch.jit._recursive:infer_concrete_type_builder"
MODULE_TO_SCRIPT = "nn_module"
DIFFUSERS_NO_SPLIT = "diffusers.models.modeling_utils:ModelMixin._get_no_split_modules"
TRAINER_RESUMES = "transformers.trainer:Trainer._load_optimizer_and_scheduler"
TRAINER_LOADS_RNG = "transformers.trainer:Trainer._load_rng_state"
SCHEDULER_IS_MADE = "torch.optim.lr_scheduler:LRScheduler._initial_step"
OPTIMIZER_IS_MADE = "torch.optim.optimizer:Optimizer._patch_step_function"
SCALER_IS_FIRST_USED = "torch.amp.grad_scaler:GradScaler._lazy_init_scale_growth_tracker"
# A wrapper on `clip_grad_norm_` itself would change the line that its warning points at.
CLIPS_BY_NORM = "torch.nn.utils.clip_grad:_clip_grads_with_norm_"
STATEFUL_LOADER_WORKER = "torchdata.stateful_dataloader.worker:_worker_loop"
RNG_REFUSED = "Could not load random states"  # what accelerate logs in place of any error there
TRAINER_CHECKPOINT = "checkpoint"
TRAINER_SAVES = "transformers.trainer:Trainer._save_checkpoint"
TRAINER_RUN_DIR = "_get_output_dir"  # a method that TRAINER_SAVES calls
TRAINER_LOADERS = {
    "_load_from_checkpoint",
    "load_from_json",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "deepspeed_load_checkpoint",
}
DCP_OPENS_FILE = "torch.distributed.checkpoint.filesystem:FileSystem.create_stream"
TRANSFORMERS_DEVICE_MAP = "transformers.modeling_utils:_get_device_map"

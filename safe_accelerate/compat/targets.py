"""The private functions that `patching/table.py` patches. If one is gone, its guard is off and `status()` says so."""

_DDP = "torch.nn.parallel.distributed"

AUTOGRAD_ENGINE = "torch.autograd.graph:_engine_run_backward"
FAILED_COLLECTIVE = "torch.distributed.c10d_logger:_get_msg_dict"  # called as any collective raises
DDP_VERIFY_SHAPES = f"{_DDP}:_verify_param_shape_across_processes"
DDP_SEND_WEIGHTS = f"{_DDP}:_sync_module_states"
DDP_SET_UP = f"{_DDP}:DistributedDataParallel._ddp_init_helper"
CHECKPOINT = "torch.utils.checkpoint:_CheckpointFrame.__init__"
TRACED_OPERATION = "torch._dynamo.utils:get_fake_value"
SCRIPTED_MODULE = "torch.jit._recursive:infer_concrete_type_builder"
DIFFUSERS_NO_SPLIT = "diffusers.models.modeling_utils:ModelMixin._get_no_split_modules"
TRANSFORMERS_DEVICE_MAP = "transformers.modeling_utils:_get_device_map"

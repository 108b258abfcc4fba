"""Every patch that the import makes. No function is patched twice."""

from typing import NamedTuple


class Patch(NamedTuple):
    guard: str  # its patches go on and off together; the part before a dot is its name in DISABLE
    target: str  # module:attribute
    wrapper: str  # module:function inside this package; takes a `Call`
    versions: str  # of the package that holds the target

    @property
    def feature(self) -> str:
        return self.guard.partition(".")[0]

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.target.partition(":")[2]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


TORCH = ">=2.5,<3"
ACCELERATE = ">=0.32.1,<2"
TRANSFORMERS = ">=4.40,<6"
DIFFUSERS = ">=0.30,<2"

C10D = "torch.distributed.distributed_c10d"
DDP = "torch.nn.parallel.distributed"
ACCELERATOR = "accelerate.accelerator:Accelerator"
OPERATIONS = "accelerate.utils.operations"

# fmt: off
PATCHES: tuple[Patch, ...] = (
    # What the other guards stand on: who is in the job, and how far each rank has come.
    Patch("job", f"{C10D}:init_process_group", "guards.process_group:init_process_group", TORCH),
    Patch("job", f"{C10D}:new_group", "guards.process_group:new_group", TORCH),
    Patch("job", f"{C10D}:destroy_process_group", "guards.process_group:destroy_process_group", TORCH),
    Patch("job", f"{C10D}:barrier", "guards.barrier:barrier", TORCH),
    Patch("job", f"{C10D}:send", "guards.process_group:point_to_point", TORCH),
    Patch("job", f"{C10D}:recv", "guards.process_group:point_to_point", TORCH),
    Patch("job", f"{C10D}:isend", "guards.process_group:point_to_point", TORCH),
    Patch("job", f"{C10D}:irecv", "guards.process_group:point_to_point", TORCH),
    Patch("job", f"{C10D}:monitored_barrier", "guards.process_group:point_to_point", TORCH),
    Patch("job", "torch.cuda.graphs:CUDAGraph.capture_begin", "guards.process_group:capture_begin", TORCH),
    Patch("job", "torch.cuda.graphs:CUDAGraph.capture_end", "guards.process_group:capture_end", TORCH),
    Patch("job.split_group", f"{C10D}:split_group", "guards.process_group:split_group", TORCH),
    Patch("job.backward", f"{ACCELERATOR}.backward", "guards.backward:backward", ACCELERATE),
    Patch("job.launch", "accelerate.state:PartialState.set_device", "guards.launch:set_device", ACCELERATE),

    # Hangs.
    Patch("hangs", f"{ACCELERATOR}.__init__", "guards.process_group:accelerator_init", ACCELERATE),
    Patch("hangs.autograd", "torch.autograd.graph:_engine_run_backward", "guards.backward:engine", TORCH),
    Patch("hangs.errors", "torch.distributed.c10d_logger:_get_msg_dict", "guards.process_group:describe_failed_call", TORCH),
    Patch("hangs.operations", f"{OPERATIONS}:gather", "guards.operations:gather", ACCELERATE),
    Patch("hangs.operations", f"{OPERATIONS}:reduce", "guards.operations:reduce", ACCELERATE),
    Patch("hangs.operations", f"{OPERATIONS}:broadcast", "guards.operations:broadcast", ACCELERATE),
    Patch("hangs.saving", "accelerate.utils.other:save", "guards.saving:save", ACCELERATE),
    Patch("hangs.saving", f"{ACCELERATOR}.save_state", "guards.saving:save_state", ACCELERATE),
    Patch("hangs.saving", f"{ACCELERATOR}.save_model", "guards.saving:save", ACCELERATE),
    Patch("hangs.transformers", "transformers.modeling_utils:PreTrainedModel.save_pretrained", "guards.saving:save", TRANSFORMERS),
    Patch("hangs.diffusers", "diffusers.models.modeling_utils:ModelMixin.save_pretrained", "guards.saving:save", DIFFUSERS),

    # Seeds.
    Patch("seed", "accelerate.utils.random:set_seed", "guards.seed:set_seed", ACCELERATE),
    Patch("seed", f"{ACCELERATOR}.prepare", "guards.seed:prepare", ACCELERATE),
    Patch("seed.transformers", "transformers.trainer_utils:set_seed", "guards.seed:set_seed", TRANSFORMERS),
    Patch("seed.diffusers", "diffusers.training_utils:set_seed", "guards.seed:set_seed", DIFFUSERS),

    # Models, replicas and data that differ between ranks.
    Patch("model", f"{DDP}:_verify_param_shape_across_processes", "guards.model:verify_param_shapes", TORCH),
    Patch("drift", f"{DDP}:DistributedDataParallel._ddp_init_helper", "guards.drift:ddp_init_helper", TORCH),
    Patch("drift", f"{DDP}:DistributedDataParallel.no_sync", "guards.drift:no_sync", TORCH),
    Patch("drift", "accelerate.optimizer:AcceleratedOptimizer.step", "guards.drift:optimizer_step", ACCELERATE),
    Patch("drift.local_sgd", "accelerate.local_sgd:LocalSGD.__enter__", "guards.drift:local_sgd", ACCELERATE),
    Patch("data", "accelerate.data_loader:prepare_data_loader", "guards.data:prepare_data_loader", ACCELERATE),

    # Broken links. The probe runs inside the job guard's init_process_group.
    Patch("transport", f"{DDP}:_sync_module_states", "guards.transport:sync_module_states", TORCH),

    # Split models.
    Patch("device_map", "accelerate.hooks:attach_align_device_hook", "guards.device_map:attach_align_device_hook", ACCELERATE),
    Patch("device_map", "accelerate.hooks:add_hook_to_module", "guards.device_map:add_hook_to_module", ACCELERATE),
    Patch("device_map", "accelerate.hooks:remove_hook_from_module", "guards.device_map:remove_hook_from_module", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:dispatch_model", "guards.device_map:dispatch_model", ACCELERATE),
    Patch("device_map", "accelerate.utils.modeling:load_checkpoint_in_model", "guards.device_map:load_checkpoint_in_model", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:cpu_offload", "guards.device_map:offload", ACCELERATE),
    Patch("device_map", "accelerate.big_modeling:disk_offload", "guards.device_map:offload", ACCELERATE),
    Patch("device_map.checkpoint", "torch.utils.checkpoint:_CheckpointFrame.__init__", "guards.device_map:checkpoint", TORCH),
    Patch("device_map.checkpoint", "torch.utils.checkpoint:CheckpointFunction.forward", "guards.device_map:reentrant_checkpoint", TORCH),
    Patch("device_map.compile", "torch._dynamo.utils:get_fake_value", "guards.device_map:traced_operation", TORCH),
    Patch("device_map.script", "torch.jit._recursive:infer_concrete_type_builder", "guards.device_map:script", TORCH),
    Patch("device_map.diffusers", "diffusers.models.modeling_utils:ModelMixin._get_no_split_modules", "guards.device_map:diffusers_no_split_modules", DIFFUSERS),
    Patch("device_map.peft", "peft.peft_model:PeftModel.__init__", "guards.device_map:peft_model", ">=0.10,<1"),
    Patch("device_map.transformers", "transformers.modeling_utils:_get_device_map", "guards.device_map:transformers_device_map", ">=4.52,<6"),
)
# fmt: on

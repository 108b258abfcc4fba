"""Each private name in `compat/` still exists upstream. After a new release, what fails here is what was renamed."""

import ast
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import needs_recorder
from test_layout import private_names, trees

from safe_accelerate.compat import c10d, flight_recorder, frames, patch_targets

C10D, DDP = "torch/distributed/distributed_c10d.py", "torch/nn/parallel/distributed.py"
OPERATIONS, MODULE = "accelerate/utils/operations.py", "torch/nn/modules/module.py"
FILES = {  # where upstream defines or uses each name; read as text, since importing them all takes long
    "accelerate/accelerator.py": "save_state() load_state() save_model() get_state_dict() prepare_model() backward() "
    "gather_for_metrics() init_handler _models _optimizers _schedulers _dataloaders _custom_objects "
    "_load_model_state_pre_hook _save_model_state_pre_hook load_state(input_dir) shutil",
    "accelerate/big_modeling.py": "add_warning()",
    "accelerate/data_loader.py": "_fetch_batches() end_of_dataloader slice_fn skip_batches BatchSamplerShard "
    "SkipBatchSampler SeedableRandomSampler initial_seed iteration IterableDatasetShard",
    "accelerate/checkpointing.py": "save_accelerator_state() logger",
    "accelerate/hooks.py": "_hf_hook _old_forward pre_forward() tied_params_map tied_params_names "
    "tied_pointers_to_remove",
    "accelerate/state.py": "_shared_state wait_for_everyone() __init__(kwargs)",
    OPERATIONS: "gather() gather_object() pad_across_processes()",
    "accelerate/utils/random.py": "synchronize_rng_state() synchronize_rng_states()",
    "concurrent/futures/thread.py": "_worker()",
    "datasets/arrow_dataset.py": "_indices",
    "diffusers/models/modeling_utils.py": "_no_split_modules save_pretrained()",
    "pdb.py": "interaction()",
    "pydevd.py": "do_wait_suspend() _do_wait_suspend()",
    "safetensors/torch.py": "save_file(tensors,filename)",
    "threading.py": "_shutdown() _register_atexit() _SHUTTING_DOWN",
    "multiprocessing/process.py": "_bootstrap() _children",
    "multiprocessing/util.py": "_exit_function()",
    "multiprocessing/connection.py": "_recv()",
    "multiprocessing/spawn.py": "_inheriting",
    "torch/_dynamo/compiled_autograd.py": "compiled_autograd_enabled",
    "torch/_dynamo/convert_frame.py": "FRAME_COUNTER",
    "torch/_dynamo/decorators.py": "_dynamo_marked_constant",
    "torch/_dynamo/eval_frame.py": "_orig_mod _torchdynamo_orig_callable",
    "torch/_dynamo/exc.py": "RestartAnalysis SkipFrame TorchRuntimeError",
    "torch/_dynamo/output_graph.py": "root_tracer root_tx grapharg example_value",
    "torch/_dynamo/symbolic_convert.py": "symbolic_locals speculation_log one_graph",
    "torch/_dynamo/utils.py": "get_fake_value(node,tx)",
    "torch/_dynamo/variables/tensor.py": "_get_data_attr",
    "torch/_library/autograd.py": "",
    "torch/_ops.py": "__call__(args) _schema _schemas",
    "torch/_tensor.py": "_backward_hooks _post_accumulate_grad_hooks",
    "torch/autograd/__init__.py": "_get_sequence_nr",
    "torch/autograd/graph.py": "_engine_run_backward()",
    "torch/cuda/__init__.py": "synchronize() _lazy_call()",
    "torch/distributed/_functional_collectives.py": "_c10d_functional",
    "torch/distributed/algorithms/_checkpoint/checkpoint_wrapper.py": "_checkpoint_wrapped_module",
    "torch/distributed/algorithms/ddp_comm_hooks/default_hooks.py": "",
    "torch/distributed/algorithms/ddp_comm_hooks/powerSGD_hook.py": "",
    C10D: "_new_process_group_helper(global_ranks_in_group,backend,group_name,timeout) send(tensor,dst,group) "
    "recv(tensor,src,group) monitored_barrier(timeout) all_reduce(tensor,group) default_pg_nccl_timeout",
    "torch/distributed/checkpoint/filesystem.py": "create_stream(path,mode)",
    "torch/distributed/checkpoint/state_dict.py": "get_model_state_dict() get_optimizer_state_dict()",
    "torch/distributed/fsdp/_common_utils.py": "_fsdp_flattened _fsdp_wrapped_module",
    "torch/distributed/fsdp/fully_sharded_data_parallel.py": "summon_full_params()",
    "torch/distributed/tensor/_api.py": "full_tensor() _local_tensor",
    "torch/distributed/utils.py": "_verify_param_shape_across_processes(process_group) "
    "_sync_module_states(module,process_group,src,broadcast_buffers,params_and_buffers_to_ignore) "
    "_sync_params_and_buffers(process_group)",
    MODULE: "state_dict() _apply() _call_impl() _compiled_call_impl _modules _parameters _buffers _forward_hooks "
    "_forward_pre_hooks _forward_hooks_with_kwargs _forward_hooks_always_called _non_persistent_buffers_set",
    DDP: "_pre_forward() _sync_buffers() _distributed_broadcast_coalesced(tensors,buffer_size) "
    "_comm_hooks _join_config _get_ddp_logging_data() _delay_all_reduce_params _use_python_reducer "
    "_in_backward_optimizers _lazy_init_ran prepare_for_backward "
    "parameters_to_ignore "
    "__init__(broadcast_buffers)",
    "torch/jit/_recursive.py": "infer_concrete_type_builder(nn_module)",
    "torch/multiprocessing/reductions.py": "rebuild_storage_fd()",
    "torch/multiprocessing/spawn.py": "_wrap(fn)",
    "torch/optim/optimizer.py": "wrapper()",
    "torch/serialization.py": "save(obj,f)",
    "torch/utils/data/_utils/worker.py": "_worker_loop()",
    "torch/utils/data/dataloader.py": "_next_data() _task_info _rcvd_idx _workers _dataset _sampler_iter "
    "_num_yielded _index_sampler _iterator _send_idx _num_workers _worker_queue_idx_cycle",
    "torch/utils/data/_utils/fetch.py": "_MapDatasetFetcher _IterableDatasetFetcher fetch()",
    "torch/optim/lr_scheduler.py": "_schedulers _milestones",
    "torch/amp/grad_scaler.py": "_per_optimizer_states",
    "datasets/iterable_dataset.py": "_distributed",
    "tqdm/std.py": "_instances",
    "torchdata/stateful_dataloader/stateful_dataloader.py": "next_iter_state _initial_iter_for_state_dict "
    "_iterator_finished _sampler_iter_yielded _snapshot _snapshot_step _steps_since_snapshot",
    "torch/utils/checkpoint.py": "__init__(recompute_fn) forward(run_function)",
    "torch/utils/_device.py": "",
    "transformers/trainer.py": "_save_checkpoint() _save() _load_from_checkpoint() get_batch_samples() training_step() "
    "_inner_training_loop() evaluation_loop() evaluate() predict() _evaluate() "
    "_load_optimizer_and_scheduler(checkpoint) _save_checkpoint(trial) _get_output_dir(trial) shutil "
    "_load_from_checkpoint(resume_from_checkpoint) train(resume_from_checkpoint) _load_rng_state() load_from_json "
    "_save_rng_state() deepspeed_load_checkpoint _trial model_wrapped",
    "transformers/trainer_utils.py": "get_last_checkpoint(folder)",
    "transformers/modeling_utils.py": "_tp_size distributed_config save_pretrained(is_main_process) "
    "_gradient_checkpointing_func",
    "transformers/generation/utils.py": "generate(synced_gpus)",
}
NATIVE = """
    torch._C:_len_torch_function_stack torch._C:_get_function_stack_at torch._C:_pop_torch_function_stack
    torch._C:_push_on_torch_function_stack torch._C:_is_alias_of torch._C:_current_graph_task_id
    torch._C:_will_engine_execute_node torch.distributed:Reducer.get_backward_stats
    torch._C:_dispatch_keyset_full_after torch._C:_dynamo.eval_frame.set_eval_frame torch:Tensor._base
    torch:Tensor._version torch:_foreach_add_ torch:_foreach_norm torch:_fused_adam_ torch:_batch_norm_impl_index
    torch.distributed.distributed_c10d:_world.pg_group_ranks torch.distributed.distributed_c10d:_get_default_store
    torch.distributed:ProcessGroup._get_backend torch.distributed:ProcessGroup._device_types
    torch.distributed:_compute_bucket_assignment_by_size torch.autograd:Variable._execution_engine.queue_callback
    torch.distributed:ProcessGroupGloo._get_sequence_number_for_group
""".split()  # noqa: SIM905
FROM_2_8 = [
    "torch._C:_distributed_c10d._dump_fr_trace_json",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame._FrameAction",
]
ON_CUDA = [
    "torch._C:_cuda_hasPrimaryContext",
    "torch._C:_cuda_getCurrentRawStream",
    "torch._C:_cuda_attach_out_of_memory_observer",
]
ON_OBJECTS = "_timeout _set_default_timeout _devices _saved_result _input_metadata _dump_nccl_trace _dump_fr_trace"
ON_OBJECTS += " _sequence_nr _raw_saved_"
# Nothing is lost without these, except for the name of a module that FSDP2 has gathered.
ONLY_IN_SOME_RELEASES = "_accelerate_added_attribute parallelism_config _in_order _module_fqn"
TARGETS = [value for name, value in vars(patch_targets).items() if name.isupper() and ":" in value]


def source_of(file):
    top, _, rest = file.removesuffix(".py").partition("/")
    if (spec := importlib.util.find_spec(top)) is None:
        pytest.skip(f"needs {top}")
    return (Path(spec.origin).parent / f"{rest}.py" if rest else Path(spec.origin)).read_text()


def missing_from(source, wanted):
    """`name` is any word in the source, and `name(a,b)` a function that takes those arguments."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    taken = [(each.name, {node.arg for node in ast.walk(each.args) if isinstance(node, ast.arg)}) for each in functions]
    for each in wanted.split():
        name, is_function, arguments = each.rstrip(")").partition("(")
        if is_function and not any(
            name == it and set(filter(None, arguments.split(","))) <= args for it, args in taken
        ):
            yield each
        elif not re.search(rf"\b{name}\b", source):
            yield name


@pytest.mark.parametrize("file", FILES)
def test_names_in_upstreams_source(file):
    assert list(missing_from(source_of(file), FILES[file])) == []


def test_a_renamed_function_or_argument_is_noticed():
    source = "def send(tensor, peer):\n    return _new"
    assert list(missing_from(source, "send(tensor) _new send(dst) recv() _old")) == ["send(dst)", "recv()", "_old"]


@pytest.mark.parametrize("target", TARGETS)
def test_patched_functions(target):
    if target in (patch_targets.FSDP_ALL_GATHER, patch_targets.FSDP_WAIT) and torch.__version__ < "2.9":
        pytest.skip("too old")
    if target == patch_targets.CLIPS_BY_NORM and torch.__version__ < "2.6":
        pytest.skip("too old")
    module, _, attribute = target.partition(":")
    source, *classes, function = source_of(module.replace(".", "/") + ".py"), *attribute.split(".")
    is_imported = module == "torch.nn.parallel.distributed" and not classes  # where the patch has to go
    if target == patch_targets.TRANSFORMERS_DEVICE_MAP or is_imported:
        assert list(missing_from(source, function)) == []
    else:
        assert list(missing_from(source, " ".join([*classes, f"{function}()"]))) == []


@pytest.mark.parametrize(
    "name",
    NATIVE
    + [pytest.param(name, marks=pytest.mark.skipif(torch.__version__ < "2.8", reason="too old")) for name in FROM_2_8]
    + [pytest.param(name, marks=pytest.mark.gpu) for name in ON_CUDA],
)
def test_native_names(name):
    assert pkgutil.resolve_name(name) is not None


def test_names_on_autograds_nodes():
    node = torch.ones(1, requires_grad=True).exp().grad_fn
    assert hasattr(type(node), "_saved_result") and node._input_metadata[0].device.type == "cpu"


def test_names_on_a_gloo_backend():
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    c10d.set_timeout(backend, 12)
    assert (c10d.timeout_of(backend), len(backend.options._devices)) == (12, 1)
    assert flight_recorder.name_for(backend) == "gloo"


ENTRY = """
    from safe_accelerate.compat import c10d, flight_recorder, frames
    flight_recorder.turn_on()
    dist.init_process_group({backend!r})
    (backend,) = c10d.backends_of(dist.group.WORLD)
    name = flight_recorder.name_for(backend)
    for _ in range(2):
        dist.all_reduce(total := torch.ones(3, dtype=torch.int32, device={device}))
        total.cpu()
    entry = flight_recorder.entries(name)[0]["0"][-1]
    assert (entry.op, entry.number, entry.dtype, list(entry.input_sizes[0])) == ("all_reduce", 2, "int32", [3]), entry
    assert entry.thread == threading.get_ident() and flight_recorder.status(name)[entry.group_id]
    assert "<module>" in [function for _, _, function in flight_recorder.origins(name, {{entry.id}})[entry.id]]
    assert c10d.timeout_of(backend) and (name == "gloo" or c10d.nccl_error(backend) is None)
    dist.destroy_process_group()
"""


@needs_recorder
def test_the_fields_of_gloos_recorder(run):
    run(ENTRY.format(backend="gloo", device="'cpu'")).assert_healthy()


@pytest.mark.xdist_group("trees")
def test_every_private_name_in_compat_is_tested_here():
    used = {name for file, tree in trees().items() if file.startswith("compat/") for name in private_names(tree)}
    used |= {*frames.SAVING, *frames.HIDDEN_OPS, *frames.DEBUGGER_PROMPTS}.union(
        *frames.CAUSES.values(), *frames.PHASES.values()
    )
    listed = [*FILES, *FILES.values(), *NATIVE, *FROM_2_8, *ON_CUDA, *TARGETS, ON_OBJECTS, ONLY_IN_SOME_RELEASES]
    words = set(re.findall(r"\w+", " ".join(listed)))
    affixes = {"_foreach_", "_fused_", "_json"}
    assert used - words - affixes == set()

"""What we assume of verl beyond its public seams. A new release of verl should fail here first."""

import ast
import functools
import inspect
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import pytest
import torch
import verl
from packaging.requirements import Requirement
from tensordict import TensorDict
from verl.single_controller.base.worker_group import WorkerGroup
from verl.trainer.ppo.v1 import PPOTrainer, PPOTrainerSeparateAsync

from verl_brorl.rollout import generation
from verl_brorl.training import trainer
from verl_brorl.training.ranks import micro_batches
from verl_brorl.training.ranks.inputs import dispatch_by_rank

SOURCE, VERL = Path(__file__).parents[1] / "verl_brorl", Path(verl.__file__).parent

# Every private name that we call, read or override, with the parameters that we rely on.
PRIVATE_NAMES = {
    "verl.trainer.ppo.v1:PPOTrainer": """
        _setup() _init_dataloader() _init_resource_pool_mgr() _save_checkpoint() _validate() _fetch_one_gen_batch()
        _step_once(metrics,timing_raw,sample_batch_size) _balance_batch(batch,metrics)
        _compute_old_log_prob(batch,metrics) _compute_ref_log_prob(batch,metrics) _compute_advantage(batch,metrics)
        _update_actor(batch,metrics) _compute_metrics(batch,metrics,timing_raw,global_steps,epoch)
        _compute_values(batch,metrics) _update_critic(batch,metrics)
        _load_checkpoint() _log_rollout_data(batch,timing_raw,rollout_data_dir)
        _val_metrics_update(data_sources,sample_uids,reward_extra_infos_dict,sample_turns,expected_acc_counts)
        _dump_generations(inputs,outputs,gts,scores,reward_extra_infos_dict,dump_path)
        _maybe_log_val_generations(inputs,outputs,scores) _get_n_gpus_for_throughput() _rollout_server_managers()
        _submit_batch_to_rollout(batch)""",
    "verl.trainer.ppo.v1.replay_buffer:ReplayBufferAsync": """
        _sync_metadata_from_transfer_queue() _dapo_filtered_keys(partition_id)
        _wait_for_next_poll(partition_id,last_debug_time) _clear_groups(partition_id,uids)
        _select_prompt_uids(partition_id,sampleable_keys,batch_size)""",
    "verl.experimental.agent_loop:AgentLoopWorker": """
        _run_agent_loop(sampling_params,trajectory,agent_name,trace) _agent_loop_postprocess(output,validate)
        _compute_teacher_logprobs(output,prompt_ids,response_ids,validate,sample_kwargs)
        _compute_multi_modal_inputs(output,input_ids)
        _compute_position_ids(input_ids,attention_mask,multi_modal_inputs)""",
    "verl.experimental.agent_loop.agent_loop:AgentLoopBase": """
        _assert_mm_supported(has_multi_modal) _cap_text_prompt_length(prompt_ids)""",
    "verl.experimental.agent_loop.agent_loop": "_agent_loop_registry",
    "verl.workers.rollout.llm_server:LLMServerClient": """
        _acquire_server(request_id) _release_server(server_id,request_id) _vllm_request_id(request_id)
        _load_balancer""",
    "verl.workers.rollout.router:GlobalRequestLoadBalancer": "_servers _inflight_requests",
    "verl.workers.rollout.base": "_ROLLOUT_REGISTRY",
    "verl.workers.rollout.replica:RolloutReplica": "_server_handle _server_address",
    "verl.workers.engine.fsdp:FSDPEngine": "_build_module() _build_fsdp_module(module) _autocast_dtype",
    "verl.single_controller.base.worker:Worker": "_query_dispatch_info(mesh_name)",
    "verl.single_controller.base.worker_group:WorkerGroup": "_dispatch_info",
    "ray.experimental.internal_kv": "_internal_kv_put(key,value,overwrite) _internal_kv_exists(key)",
    "ray._private.worker": "_post_init_hooks",
}
LISTED = [(owner, entry) for owner, entries in PRIVATE_NAMES.items() for entry in entries.split()]
# Ours, or another library's, though some file of verl that we build on uses the same word.
NOT_VERLS = {"_attn_implementation"}


@pytest.mark.parametrize(("owner", "entry"), LISTED)
def test_private_name_exists(owner, entry):
    module, _, class_name = owner.partition(":")
    holder = getattr(import_module(module), class_name) if class_name else import_module(module)
    name, is_function, parameters = entry.rstrip(")").partition("(")
    if is_function:
        expected = [parameter for parameter in parameters.split(",") if parameter]
        actual = [parameter for parameter in inspect.signature(getattr(holder, name)).parameters if parameter != "self"]
        assert actual[: len(expected)] == expected
    else:
        assert hasattr(holder, name) or f"self.{name}" in inspect.getsource(holder)


def test_the_package_requires_the_verl_that_is_tested():
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    assert {str(each.specifier) for each in listed if each.name == "verl"} == {f"=={version('verl')}"}


@functools.cache
def private_names_in_use():
    """By file: any private attribute, method or import of ours that verl's trainer, rollout or engine code has too."""
    holders = [owner.partition(":") for owner in PRIVATE_NAMES if owner.startswith("verl")]
    sources = [
        inspect.getsource(getattr(import_module(m), name) if name else import_module(m)) for m, _, name in holders
    ]
    verls = set(re.findall(r"(?:def |self\.|^)(_[A-Za-z]\w*)", "\n".join(sources), re.MULTILINE)) - NOT_VERLS
    found = {}
    for file in SOURCE.rglob("*.py"):
        if {"rollout", "training", "cpu"} & set(file.relative_to(SOURCE).parts) or "verl." in file.read_text():
            nodes = ast.walk(ast.parse(file.read_text()))
            kinds = ast.Attribute | ast.FunctionDef | ast.AsyncFunctionDef | ast.alias
            if used := verls & {getattr(node, "attr", None) or node.name for node in nodes if isinstance(node, kinds)}:
                found[str(file.relative_to(SOURCE.parent))] = used
    return found


def test_no_private_name_is_missing_from_the_list():
    assert set().union(*private_names_in_use().values()) <= {entry.partition("(")[0] for _, entry in LISTED}


def test_private_names_are_in_the_six_files_that_the_import_rules_name():
    ignores = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]["per-file-ignores"]
    doors = {name for name, rules in ignores.items() if name.startswith("verl_brorl/") and "TID251" in rules}
    assert {name: used for name, used in private_names_in_use().items() if name not in doors} == {}
    assert len(doors) <= 6


def test_verl_collects_by_the_ranks_that_the_trainer_has_noted():
    group = WorkerGroup(resource_pool=None)
    group._workers, group._query_collect_info = [None, None], lambda role: [True, False]
    group._query_dispatch_info = lambda role: [0, 0]
    collect, outputs = dispatch_by_rank("actor")["collect_fn"], [TensorDict({"x": torch.ones(1)}, 1), None]
    with pytest.raises(AssertionError):
        collect(group, outputs)
    assert trainer._data_parallel_ranks(group, "actor") == [0, 0]
    assert collect(group, outputs)["x"].tolist() == [1]


def test_the_engines_that_we_match_by_name_still_pack_in_that_method():
    files = {"FSDPEngine": "fsdp", "MegatronEngine": "megatron"}
    assert set(micro_batches._PACKINGS) == {f"{engine}.forward_backward_batch" for engine in files}
    for engine, folder in files.items():
        path = f"workers/engine/{folder}/transformer_impl.py"
        assert parameters_in(path, engine, "forward_backward_batch") == {
            "self",
            "data",
            "loss_function",
            "forward_only",
        }
        assert parameters_in(path, f"{engine}WithLMHead", "forward_backward_batch") is None


def test_an_unknown_engine_is_named(monkeypatch, caplog):
    engine = type("OwnEngine", (), {"forward_backward_batch": lambda self: None})
    monkeypatch.setattr(micro_batches.EngineRegistry, "get_engine_cls", lambda *_: engine)
    assert micro_batches._packing_model_type.__wrapped__("language_model", "own") == "language_model"
    assert "OwnEngine" in caplog.text


def read_of_the_batch(method, after=""):
    """The attributes of `batch` that this method of verl's reads, and the calls to which it hands the whole."""
    source = inspect.getsource(method)
    source = source[source.index(after) :]
    return set(re.findall(r"\bbatch\.(\w+)", source)), set(re.findall(r"(\w+)\(batch\b", source))


def test_verl_only_hands_on_what_we_pass_as_its_batch():
    """After the first stage that is an `Update`, and in `_update_actor` an `UpdateWork`."""
    stages = "balance_batch compute_old_log_prob compute_ref_log_prob compute_values compute_advantage update_critic"
    calls = {f"_{name}" for name in (*stages.split(), "update_actor")}
    assert read_of_the_batch(PPOTrainer._step_once, "self._balance_batch") == (set(), calls)
    assert read_of_the_batch(PPOTrainerSeparateAsync._compute_old_log_prob) == (set(), {"_compute_old_log_prob"})
    assert read_of_the_batch(PPOTrainer._update_actor) == ({"extra_info"}, {"update_actor"})


def parameters_in(path, class_name, method):
    """From the source, because these modules import only beside a GPU build of their library."""
    (owner,) = (n for n in ast.parse((VERL / path).read_text()).body if getattr(n, "name", None) == class_name)
    found = [node for node in owner.body if getattr(node, "name", None) == method]
    return {argument.arg for argument in found[0].args.args} if found else None


def test_the_gpu_servers_take_the_calls_that_we_make():
    vllm, sglang = (
        "workers/rollout/vllm_rollout/vllm_async_server.py",
        "workers/rollout/sglang_rollout/async_sglang_server.py",
    )
    assert "self.engine = " in (VERL / vllm).read_text()
    assert "self.tokenizer_manager.generate_request(" in (VERL / sglang).read_text()
    assert '"rid": request_id' in (VERL / sglang).read_text()
    for path, replica in ((vllm, "vLLMReplica"), (sglang, "SGLangReplica")):
        assert "reject_request" in parameters_in(path, replica, "abort_all_requests")


def test_vllms_server_seeds_by_replica_waits_for_first_tokens_and_returns_no_text():
    source = (VERL / "workers/rollout/vllm_rollout/vllm_async_server.py").read_text()
    assert '"seed": self.replica_rank + self.config.seed' in source
    assert "max_concurrency=self.max_concurrency" in source
    assert re.search(r"async for output in generator:\s+if not admitted:", source)
    assert not re.search(r"\.text\b|decoded_token", source)


@pytest.mark.parametrize(
    ("engine", "size"),
    [
        ("fsdp", "self.ulysses_sequence_parallel_size"),
        ("megatron", "self.engine_config.context_parallel_size"),
        ("veomni", "parallel_state.get_parallel_state().ulysses_size"),
        ("torchtitan", "self.engine_config.tensor_parallel_size"),
    ],
)
def test_each_engine_multiplies_the_limit_on_tokens_by_the_size_that_we_divide_by(engine, size):
    assert "max_token_len_per_gpu * sp_size" in (VERL / "workers/engine/utils.py").read_text()
    assert f"(data, sp_size={size})" in (VERL / f"workers/engine/{engine}/transformer_impl.py").read_text()


def test_megatron_counts_the_loss_mask_and_hands_our_loss_the_micro_batch():
    source = (VERL / "workers/engine/megatron/transformer_impl.py").read_text()
    assert re.search(r'loss_mask = data\["loss_mask"\]\s+batch_num_tokens =', source)
    assert "loss_function(model_output=model_output, data=data, dp_group=" in source


SNAPSHOT = """
import json, hydra, verl
from importlib.metadata import entry_points
from omegaconf import OmegaConf
from verl.plugin.platform import PlatformRegistry, platform_manager
from verl.trainer.ppo import core_algos
def snapshot():
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = OmegaConf.to_yaml(hydra.compose("ppo_trainer"))
    entries = core_algos.ADV_ESTIMATOR_REGISTRY | {f"loss {k}": v for k, v in core_algos.POLICY_LOSS_REGISTRY.items()}
    names = {name: id(function) for name, function in entries.items()}
    return [config, PlatformRegistry.registered_names(), platform_manager._current_platform is None, names]
before = snapshot()
entry_points(group="verl.plugins")["verl_brorl"].load()
print(json.dumps([before, snapshot()]))
"""


@pytest.mark.costly
def test_installing_the_package_adds_six_names_and_changes_nothing(tmp_path):
    env = os.environ | {"VERL_USE_EXTERNAL_PLUGINS": "none", "VERL_PLATFORM": ""}
    output = subprocess.run([sys.executable, "-c", SNAPSHOT], env=env, cwd=tmp_path, capture_output=True, check=True)
    (*before, names_before), (*after, names_after) = json.loads(output.stdout.splitlines()[-1])
    assert after == before
    assert after[2], "the platform must stay open to plugins that load later"
    assert names_before.items() <= names_after.items()
    assert names_after.keys() - names_before.keys() == {
        "brorl",
        "exploration",
        "maxrl",
        "pass_at_k",
        "loss mis",
        "loss luffy",
    }


def test_the_tool_agent_words_its_errors_as_we_count_them():
    assert (
        len(set(generation._TOOL_ERROR.findall((VERL / "experimental/agent_loop/tool_agent_loop.py").read_text()))) == 3
    )

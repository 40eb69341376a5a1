# SPDX-License-Identifier: Apache-2.0
"""The code that a replay stands in for, and the calls that vLLM makes in it.

A replay skips whatever a stage does on the host, and freezes each host value that it
passes to a kernel. So someone must read a new call before it is listed here. Until
then, the rebase reports it, and the engine runs stock.
"""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from vllm.overlay.steps import for_text, plans_on_host
from vllm.overlay.watch import Members, full_name, methods_of
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.utils import groups_with_metadata_builders

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# By class and method, the names that it calls. `vllm-overlay rebase` reads this too.
KNOWN_CALLS = {
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": {
        "execute_model": """
            BatchDescriptor ExecuteModelState _merge_ec_connector_no_forward _replace
            _set_active_loras add_kv_checksums add_requests
            add_upstream_aux_hidden_states apply_staged_writes begin_step
            build_slot_mappings_by_layer cdiv diff dispatch_cg_and_sync_dp
            dummy_inputs_embeds execute execute_as_agreed finish_forward finish_requests
            forward_start free_states gather_batch_req_state
            get_num_active_loras_for_dispatch get_num_tokens_for_dispatch
            handle_preemptions items keys
            make_cudagraph_stats make_dummy make_lora_inputs maybe_get_output model
            no_forward note_replay note_step num_blocks_per_group pre_forward prepare
            prepare_attn prepare_dcp_local_seq_lens prepare_dummy_attn prepare_forward
            prepare_inputs prepare_inputs_embeds prepare_inputs_for_capture_or_profile
            prepare_intermediate_tensors preprocess_state random_ record_batch
            refill_draft_budget relay_aux_hidden_states requires_raw_input_tokens run
            run_fullgraph run_pw_graph select send_positions set_active_mm_loras
            set_dummy_context set_forward_context update_encoder_inputs
            update_pp_decode_requests update_requests values
        """,
        "prepare_inputs": """
            InputBatch add align_mamba_prefill_checkpoints arange async_tensor_h2d
            combine_sampled_and_draft_tokens compact_batch cumsum empty
            expand_idx_mapping fill_ from_numpy partition_batch prepare
            prepare_pos_seq_lens prepare_prefill_inputs reallocate_drafts zeros
        """,
        "prepare_attn": """
            compute_slot_mappings gather_block_tables prepare_attn
        """,
        "sample": """
            all_to_all_vocab_shards apply_grammar_bitmask compute_logits_local
            compute_sample_logits gather_sampler_output get_logprobs_dims index_fill_
            rejection_sampler sample sampler shard_sampler_inputs
        """,
        "postprocess_sampled": """
            has_postprocessed post_update postprocess_state
        """,
        "sample_tokens": """
            AsyncOutput ModelRunnerOutput _get_num_drafted_and_verified add_kv_checksums
            broadcast broadcast_drafts compute_prompt_logprobs
            compute_prompt_token_id_logprobs draft_context finalize_step
            gather_mm_embeddings get_drafter_hidden_states paths_of_step post_forward
            postprocess_num_computed_tokens postprocess_sampled postprocess_state
            prepare_output prepare_propose propose receive record_confidences
            restore_for_sampling sample set_draft_tokens sync_drafts
            transfer_results_taker wait_for_stream with_ec_conn_output
            with_kv_conn_output_only
        """,
    },
    "vllm.v1.worker.gpu.sample.sampler.Sampler": {
        "__call__": """
            SamplerOutput apply_trace compute_topk_scores from_logits get_logprobs_dims
            get_num_nans get_num_sampled_and_rejected new_empty numpy sample tolist view
        """,
        "sample": """
            _sample_random any_explicit_seed any_greedy apply_sampling_params
            get_top_k_top_p
        """,
        "_sample_random": """
            apply_top_k_top_p flashinfer_sample gumbel_sample to xpu_sample
        """,
        "apply_sampling_params": """
            LogitsContext apply apply_min_p apply_temperature apply_top_k_top_p copy_
            empty_like
        """,
    },
}


def input_stages(runner: "GPUModelRunner") -> list[object]:
    """What an input graph stands in for."""
    methods = "gather_batch_req_state", "prepare_inputs", "prepare_attn"
    helpers = "model_state", "block_tables", "eplb", "step_timing"
    builders = dict.fromkeys(
        each
        for groups in runner.attn_groups
        for group in groups_with_metadata_builders(groups)
        for each in (
            group.get_metadata_builder(),
            for_text(group.get_metadata_builder()),
        )
        if not plans_on_host(each)
    )
    rope = getattr(runner.model_state, "rope_state", None)
    owners = (*(getattr(runner, name) for name in helpers), *builders, rope)
    return [
        Members(runner, methods + helpers),
        Members(runner.cudagraph_manager, ["dispatch"]),
        _functions_called(runner, "execute_model", *methods),
        *(methods_of(each) for each in owners if each is not None),
    ]


def sampling_stages(runner: "GPUModelRunner") -> list[object]:
    """What a sampling graph stands in for, beside what an input graph does."""
    methods, sampler = ("sample", "postprocess_sampled"), runner.sampler
    states = sampler.sampling_states, sampler.thinking_budget_state
    return [
        Members(runner, (*methods, "sampler", "rejection_sampler")),
        _functions_called(runner, *methods),
        _functions_called(sampler, "__call__", "_sample_random"),
        *filter(None, (sampler, runner.rejection_sampler)),
        *map(methods_of, (*states, *sampler.logits_processors)),
    ]


def _functions_called(owner: object, *methods: str) -> Members:
    """Those that the methods find among their module's globals."""
    known, module = KNOWN_CALLS[full_name(type(owner))], sys.modules[owner.__module__]
    names = " ".join(known.get(method, "") for method in methods).split()
    return Members(module, sorted(vars(module).keys() & names))


def unknown_stage() -> str | None:
    """The first call that is not listed, in words."""
    for owner, methods in KNOWN_CALLS.items():
        for method, known in methods.items():
            function = getattr(resolve_obj_by_qualname(owner), method)
            if new := set(_called(function)).difference(known.split(), dir(builtins)):
                return f"vLLM's {method} calls {min(new)}, which a replay would skip"
    return None


def _called(function: Callable[..., object]) -> Iterator[str]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        definition = None
    if not isinstance(definition, ast.FunctionDef):
        yield "code that cannot be read"
        return
    for node in (node for line in definition.body for node in ast.walk(line)):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
                yield name

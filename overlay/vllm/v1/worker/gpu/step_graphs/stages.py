# SPDX-License-Identifier: Apache-2.0
"""Notice when vLLM adds a stage to the code that a replay stands in for.

A replay skips whatever a stage does on the host, and freezes each host value that it
passes to a kernel. So someone must read a new call before it is listed here. Until
then, the rebase reports it, and the engine runs stock.
"""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable, Iterator

from vllm.utils.import_utils import resolve_obj_by_qualname

# By class and method, the names that it calls. `vllm-overlay rebase` reads this too.
KNOWN_CALLS = {
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": {
        "execute_model": """
            BatchDescriptor ExecuteModelState _merge_ec_connector_no_forward _replace
            _set_active_loras add_kv_checksums add_requests
            add_upstream_aux_hidden_states apply_staged_writes begin_step
            build_slot_mappings_by_layer cdiv diff dispatch_cg_and_sync_dp
            dummy_inputs_embeds execute finish_forward finish_requests forward_start
            free_states gather_batch_req_state get_num_active_loras_for_dispatch
            get_num_tokens_for_dispatch handle_preemptions items keys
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
        "apply_sampling_params": """
            LogitsContext apply apply_min_p apply_temperature apply_top_k_top_p copy_
            empty_like
        """,
    },
}


def unknown_stage() -> str | None:
    """The first call that is not listed, in words."""
    for owner, methods in KNOWN_CALLS.items():
        for method, known in methods.items():
            function = getattr(resolve_obj_by_qualname(owner), method)
            if new := set(_called(function)).difference(known.split(), dir(builtins)):
                return f"vLLM's {method} calls {min(new)}, which a replay would skip"
    return None


def _called(function: Callable[..., object]) -> Iterator[str]:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in (node for line in definition.body for node in ast.walk(line)):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
                yield name

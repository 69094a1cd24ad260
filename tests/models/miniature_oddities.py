"""What the general rules of miniature.py miss, by a pattern of model types. Every entry that matches applies."""

import re

# Under this key are the arguments of the full-size config, which is then shrunk.
FULL_SIZE = "full_size"
# Leaves a field for the config to derive.
DERIVED = ...

EXPERTS = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
SHARED_CACHE = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
HALF_ROTATED = {"rope_parameters": {"partial_rotary_factor": 0.5}}
# Time, height and width share the four frequencies of eight rotated channels.
SECTIONS = {"rope_parameters": {"mrope_section": [2, 1, 1]}}

ODDITIES = {
    # Layers and options that checkpoints have and the defaults lack.
    "qwen[23]|qwen2_moe|smollm3|dots1": WINDOWED,
    "qwen2|llama4_text": {"tie_word_embeddings": True},
    "qwen3|gemma[23]?(_text)?": {"head_dim": 16},
    "phi3|phi4_multimodal|minimax_m2": HALF_ROTATED,
    "phi3|mixtral|starcoder2|phimoe": {"sliding_window": 4},
    "qwen[23]_moe|qwen3_next|qwen3_vl_moe_text": {"mlp_only_layers": [0], "norm_topk_prob": True},
    "flint|kolibri1_1": {"mlp_only_layers": [0]},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "gpt_neo": {"window_size": 4},
    "minimax_m3_vl_text": {
        "layer_types": DERIVED,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "index_n_heads": 2,
        "mlp_layer_types": ["dense", "sparse"],
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "local_layer_ids": DERIVED,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "phimoe": {"lm_head_bias": True, "attention_bias": True},
    "cohere|glm4_moe": {"use_qk_norm": True},
    "deepseek_v2|deepseek_ocr2_text|dots1": ROUTED,
    "deepseek_v2|deepseek_ocr2_text": {"n_group": 2, "topk_group": 1},
    "hunyuan_v1_moe": {"moe_topk": 2},
    "gemma4_text|diffusion_gemma_text": EXPERTS,
    "gemma4_text": {"enable_moe_block": True},
    "gemma3n_text": SHARED_CACHE | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "granitemoeshared": {"shared_intermediate_size": 24},
    "lfm2(_moe)?": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": DERIVED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "falcon_h1": {"mlp_multipliers": [0.6, 1.4], "ssm_multipliers": [0.6, 0.8, 1.2, 1.4, 0.7], "mamba_rms_norm": True},
    "(qwen2(_5)?_vl|qwen2_5_omni|qwen3_vl(_moe)?|qwen3_omni_moe|paddleocr_vl|glm_ocr|cosmos3_edge)_text": SECTIONS,
    "(qwen3_5|qwen4|qwen4_exp)(_moe)?_text": SECTIONS | {"head_dim": 16},
    "glm4v(_moe)?_text": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
    },
    "ernie4_5_vl_moe_text": {"rope_parameters": {"mrope_section": [1, 1, 2]}},
    "hunyuan_vl_text": {"rope_parameters": {"mrope_section": [1, 1, 1, 1]}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    # Fields that the defaults leave empty, or that must agree with others.
    "hunyuan_v1_(dense|moe)|hunyuan_vl_text|ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "blt": {"use_cache": False},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"hidden_size": 32, "output_attentions": DERIVED}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": DERIVED,
        # Its scales are divided by this.
        "initializer_range": 1.0,
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots3_note_text": {"head_dim": 24, "per_layer_config": {}, "rope_parameters": DERIVED},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "hy_v4_vl_text": SECTIONS,
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
    "kolibri1_1": {
        "index_layers": DERIVED,
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 8,
        "head_dim": 16,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "mamba2": {"num_heads": 8},
    "mistral4": {"rope_parameters": {"partial_rotary_factor": 1 / 3}},
    "qwen4(_exp|_moe)?_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "glm5_next_text": {"index_kpool": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "rwkv": {"attention_hidden_size": 32},
    "step3p5|step3p7_text": {"sliding_window": 4},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        **dict.fromkeys(["attention_hidden_size", "attention_head_dim", "hybrid_layer_ids"], DERIVED),
    },
    "zaya": {"num_experts_per_tok": 1},
    "udop|vision-encoder-decoder": {"decoder_start_token_id": 1, "pad_token_id": 0},
    "qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 6},
    # Vision towers, and their way into the text.
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 96},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon|emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 10}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "gemma4(_unified)?": {FULL_SIZE: {"vision_config": {}}},
    "gemma4(_unified)?_vision": {"pooling_kernel_size": 2},
    "gemma4_unified_vision": {"output_proj_dims": 32, "mm_posemb_size": 16},
    "gemma4_vision": {"position_embedding_size": 16},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "downsample_rate": "2/4",
        "vision_config": {"hidden_size": 64},
    },
    "florence_vision": {"patch_size": [7, 3, 3, 3], "num_groups": [4] * 4, "depths": [1] * 4},
    "pp_formulanet": {"vision_config": {"post_conv_in_channels": 32}},
    "llama4_vision_model": {"intermediate_size": 128},
    "llava_(next(_video)?|onevision)|granite4_vision": {"image_grid_pinpoints": [[16, 16]]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "num_global_layers": 1, "vision_output_dim": 64},
    "molmo[23]": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "muse_(glimmer|spark)": {"out_hidden_size": 128},
    "(qwen2_5_vl|exaone4_5|ovis2_5)_vision|qwen2_5_omni_vision_encoder": {"window_size": 8},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}


def oddities(model_type):
    found = {}
    for pattern, fields in ODDITIES.items():
        if re.fullmatch(pattern, model_type):
            found |= fields
    return found

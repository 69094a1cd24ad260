"""A tiny random model of every causal and image-text type in the installed transformers."""

import copy
import re

import torch
import transformers
from miniature_inputs import SPECIAL_TOKENS, VOCABULARY
from miniature_oddities import DERIVED, FULL_SIZE, oddities
from transformers.models.auto import modeling_auto

CAUSAL, IMAGE_TEXT = "causal", "image-text"
AUTO = {CAUSAL: transformers.AutoModelForCausalLM, IMAGE_TEXT: transformers.AutoModelForImageTextToText}
TYPES = [
    *((CAUSAL, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    *((IMAGE_TEXT, name) for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
]
MOST_PARAMETERS = 20_000_000
DEPTH = "num_hidden_layers|n_layers?|num_layers|depth|layers|(num_)?(en|de)coder_layers"

# The first pattern that matches a field's whole name gives its value. A size replaces only a positive one.
SIZES = {
    "vocab_size(_per_layer_input)?|(decoder|unpadded|output|shape|pronunciation)_vocab_size": VOCABULARY,
    "(text_|vision_|out_|encoder_|decoder_)?hidden_size|d_model|n_embd|emb(ed)?_dim|(in|out)put_embedding_size": 32,
    "embedding_(size|dim)|word_embed_proj_dim|projection_(hidden_)?(dim|size)|lru_width|output_(dim|channels)": 32,
    "(vision|projector)_(in|out)put_dim|projector_hidden_size|ple_embed_dim|hidden_size_global|.*_embed_dim": 32,
    "(moe|expert|shared?)_.*(intermediate|hidden)_size|share_expert_dim": 24,
    ".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 48,
    ".*(key_value|kv)_heads|kv_n_heads|linear_num_key_heads|num_query_groups": 2,
    "(n_mamba|mamba_n|mamba_num)_heads": 8,
    "mamba_(d_head|head_?dim)|qk_rope_head_dim|.*_rank|hc_lowrank|d_rel|hidden_size_per_layer_input": 8,
    ".*_heads|n_head": 4,
    "mamba_d_ssm": 64,
    "(mamba_d|ssm)_state(_size)?|state_size|router_hidden_size": 8,
    "(mamba_)?n_?groups": 2,
    "qk_head_dim": 24,
    "v_head_dim|linear_value_head_dim": 12,
    "(qk_nope|index|indexer|linear|linear_key)_head_dim": 16,
    ".*head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": 8,
    "rotary_dim": 4,
    "(n_routed|(moe_)?num(_local)?)_experts": 8,
    "num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|zero_expert_num|n_group|num_expert_group": 2,
    "topk_group|first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers": 1,
    "sliding_window(_size)?|attention_(chunk|window)_size|local_attention(_window_len)?|(mamba_)?chunk_size": 4,
    "index_topk|keep_window_size|num_query_tokens|resampler_(n|num)_latents": 6,
    "max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|original_max_position_embeddings": 128,
    "image_size": 16,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "mm_tokens_per_image": 4,
    "resampler_depth|hc_sinkhorn_iters|num_blocks": 2,
    "codebook_(size|dim)|num_embeddings|base_channels|latent_channels": 32,
    "ngram_vocab_size_base|encoder_hash_byte_group_vocab|rel_extent": 64,
}
# What checkpoints set and the defaults leave neutral, or too loose to bite at this size.
OPTIONS = {
    ".*(drop_?out|drop_path|pdrop|layerdrop|jitter).*": 0.0,
    "(final|attn)_logit_softcapping|(output_logit|logits)_soft_cap|swiglu_limit|clip_qkv": 1.5,
    "logit_scale|(lm_head|attention|attention_in|attention_out|key|residual|ssm_in|ssm_out)_multiplier": 0.6,
    "logits_scaling|embedding_multiplier|routed_scaling_factor": 1.7,
    "router_aux_loss_coef|aux_loss_coef|moe_loss_weight|z_loss_coefficient": 0.1,
    "query_pre_attn_scalar": 12,
    "is_decoder|use_cache": True,
}


def build(kind, model_type):
    """The same model at every call, in training mode. The random state is left as it was."""
    config = configure(model_type)
    # SDPA has no soft cap, so transformers drops it there.
    capped = getattr(text_config(config), "attn_logit_softcapping", None)
    options = {"dtype": torch.float32} | ({"attn_implementation": "eager"} if capped else {})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with _Budget():
            model = AUTO[kind].from_config(config, **options)
        _randomise(model)
    return model.train()


def text_config(config):
    return getattr(config, "text_config", None) or config


def configure(model_type):
    default = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(oddities(model_type).get(FULL_SIZE, {})))
    return type(default)(**_shrunk(default, {}))


def _shrunk(config, from_parent):
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith(("_", "transformers_"))}
    odd = copy.deepcopy(oddities(config.model_type) | from_parent)
    odd.pop(FULL_SIZE, None)
    _keep_each_kind_of_layer(fields)
    for name, value in fields.items():
        if isinstance(inner := vars(config).get(name), transformers.PretrainedConfig):
            fields[name] = _shrunk(inner, odd.pop(name, {}))
        else:
            fields[name] = _shrunk_field(name, value)
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    _rotate_half_or_all(fields)
    if "rope_parameters" in odd and "rope_scaling" in fields:
        odd |= _rope_as_in_transformers_4(odd.pop("rope_parameters"))
    if isinstance(odd.get("rope_parameters"), dict):
        odd["rope_parameters"] = (fields.get("rope_parameters") or {}) | odd["rope_parameters"]
    return {name: value for name, value in (fields | odd).items() if value is not DERIVED}


def _rope_as_in_transformers_4(parameters):
    found = {name: value for name, value in parameters.items() if name == "partial_rotary_factor"}
    if "mrope_section" in parameters:
        found["rope_scaling"] = {"rope_type": "default", "mrope_section": parameters["mrope_section"]}
    return found


def _lookup(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _shrunk_field(name, value):
    if re.search("token_(id|index)$", name):
        known = _lookup(SPECIAL_TOKENS, re.sub("_token_(id|index)$", "", name))
        return known if known is not None else value if value is None else SPECIAL_TOKENS["other"]
    if (option := _lookup(OPTIONS, name)) is not None and isinstance(value, int | float | None):
        return option if value is None else type(value)(option) if option == 0 else option
    if (size := _lookup(SIZES, name)) is None:
        return value
    if isinstance(value, list | tuple):
        return type(value)(size for _ in value)
    return size if type(value) is int and value > 0 else value


def _keep_each_kind_of_layer(fields):
    """Keeps the first layer of each kind, and at least two."""
    for name in [name for name in fields if re.fullmatch(DEPTH, name) and type(fields[name]) is int]:
        depth = fields[name]
        lists = {key: value for key, value in fields.items() if isinstance(value, list | tuple) and len(value) == depth}
        if depth <= 2:
            continue
        firsts = {}
        for layer in range(depth):
            kind = [value[layer] for key, value in lists.items() if re.search("type|rope|sparsity", key)]
            firsts.setdefault(str(kind), layer)
        kept = sorted(firsts.values()) if len(firsts) > 1 else [0, 1]
        fields[name] = len(kept)
        fields |= {key: type(value)(value[layer] for layer in kept) for key, value in lists.items()}
        if sources := fields.get("kv_source_layers"):
            fields["kv_source_layers"] = [kept.index(old) if old in kept else new for new, old in enumerate(sources)]
        if overrides := fields.get("per_layer_config"):
            by_layer = {int(layer): each for layer, each in overrides.items()}
            fields["per_layer_config"] = {
                new: {key: 2 * (_lookup(SIZES, key) or 0) or value for key, value in by_layer[old].items()}
                for new, old in enumerate(kept)
                if old in by_layer
            }
    for name in ("deepstack_visual_indexes", "fullatt_block_indexes", "global_attn_indexes", "attn_layer_indices"):
        if name in fields:
            fields[name] = [1]


def _rotate_half_or_all(fields):
    """A smaller share of so narrow a head would be an odd number of channels."""
    rope = fields.get("rope_parameters") or {}
    for each in [fields, rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if 0 < (each.get("partial_rotary_factor") or 1) < 1 and "qk_rope_head_dim" not in fields:
            each["partial_rotary_factor"] = 0.5


class _Budget:
    """Stops a model that a missed field has left large, before its weights are written."""

    def __enter__(self):
        self._count = 0
        self._hook = torch.nn.modules.module.register_module_parameter_registration_hook(self._add)

    def _add(self, module, name, parameter):
        self._count += parameter.numel()
        if self._count > MOST_PARAMETERS:
            raise ValueError(f"not shrunk enough: {type(module).__name__}.{name} is {tuple(parameter.shape)}")

    def __exit__(self, *error):
        self._hook.remove()


@torch.no_grad()
def _randomise(model):
    """Activations stay near 1, so that every branch matters and float32 is accurate."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if name.endswith("A_log"):
            # A slow decay, so that a recurrence's state lasts the row.
            parameter.normal_(-1, 0.5)
        elif parameter.squeeze().dim() < 2:
            parameter.nan_to_num_(0, 0, 0).add_(torch.randn_like(parameter), alpha=0.3)
        else:
            inputs = parameter[0].numel() if parameter.dim() > 3 else parameter.shape[-1]
            parameter.normal_(std=max(inputs, 16) ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.1)
        elif name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), 8).argsort()[:, : buffer.shape[1]])

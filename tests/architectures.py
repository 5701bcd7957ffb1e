"""Any causal architecture of transformers at a tiny size, and what the plain model says."""

import copy
import warnings

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, MOST_PARAMETERS = 96, 30e6

SIZES = {
    32: "hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim lru_width d_embed "
    "input_embedding_size output_embedding_size attention_hidden_size moe_latent_size embedding_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size feed_forward_size",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size o_lora_rank",
    8: "head_dim d_head dim_head kv_channels v_head_dim state_size mamba_d_state linear_key_head_dim ssm_state_size "
    "linear_value_head_dim hidden_size_per_layer_input global_head_dim index_head_dim linear_head_dim swa_head_dim "
    "mamba_head_dim mamba_d_head chunk_size mamba_chunk_size qk_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads linear_num_heads index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers zero_expert_num "
    "sliding_window attention_chunk_size attention_window_size window_size",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
# Where the sizes above do not fit together.
OWN = {
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1]},
    "granitemoehybrid": {"mamba_n_heads": 8, "layer_types": ["mamba", "attention"] * 2},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_ssm": 64},
    "nemotron_h": {"mamba_num_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_tok": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
}


def tiny_config(name, **options):
    return _shrunk(CONFIG_MAPPING[name](), OWN.get(name, {}) | options)


def _shrunk(default, options):
    given, depth = {}, getattr(default, "num_hidden_layers", None)
    for key, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            given[key] = _shrunk(value, OWN.get(value.model_type, {}) | options.get(key, {}))
        elif key in TINY and (type(value) is int or (value is None and key in ("head_dim", "num_key_value_heads"))):
            given[key] = TINY[key]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            given[key] = {"pad_token_id": 1, "eos_token_id": 0}.get(key, VOCABULARY - 1)
        elif isinstance(value, list) and len(value) == depth and depth > 4:  # one entry for each layer
            kinds = [*dict.fromkeys(map(repr, value))]
            given[key] = [
                TINY.get(key) or next(v for v in value if repr(v) == kinds[at % len(kinds)]) for at in range(4)
            ]
    if "kv_lora_rank" in given:
        given |= {key: 4 for key in ("num_key_value_heads", "head_dim") if key in given}
    nested = {key for key, value in given.items() if isinstance(value, PreTrainedConfig)}
    return type(default)(**given | {key: value for key, value in options.items() if key not in nested})


def tiny_model(name, **options):
    """With weights large enough that a wrong position or mask shows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = tiny_config(name, **options)
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        weight.data.normal_(std=0.15)
    return model


def plain_logits(model, tokens):
    """(tokens, vocabulary) of one row by itself."""
    ids = torch.tensor([tokens])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float()

"""Small random transformers models. No eps or iteration count has its default, so that a wrong one shows."""

import torch
import transformers

VOCABULARY = 64
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 64,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 3e-3,
    "rms_norm_eps": 2e-2,
    "pad_token_id": None,
    "eos_token_id": None,
}
VISION = {
    "depth": 1,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
}
HY4 = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "v_head_dim": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "mlp_layer_types": ["dense", "sparse"],
    "hc_magnitude": 1.5,
    "bos_token_id": None,
}


def deepseek_v4(**changes):
    options = {
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    }
    config = transformers.DeepseekV4Config(**SHARED | options | changes)
    model = transformers.DeepseekV4ForCausalLM(config)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    return model


def glm5_next(**changes):
    options = {
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "kv_lora_rank": 16,
        "v_head_dim": 16,
        "qk_nope_head_dim": 16,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
        "index_kpool": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse"],
    }
    vision = VISION | {"projection_intermediate_size": 16}
    config = transformers.Glm5NextConfig(text_config=SHARED | options | changes, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(config)


def hy_v4(**changes):
    return transformers.HYV4ForCausalLM(transformers.HYV4Config(**SHARED | HY4 | changes))


def hy_v4_vl(**changes):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    config = transformers.HYV4VLConfig(text_config=SHARED | HY4 | rope | changes, vision_config=VISION)
    return transformers.HYV4VLForConditionalGeneration(config)


def shaken(model):
    """Stock initialisation leaves norms at 1 and `comb` nearly uniform, which hides a swapped or transposed one."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (0.5 if name.endswith(("base", "scale")) else 0.1)
    return model

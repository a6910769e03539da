"""Where the parameters and settings of a transformers model go in a GGUF file."""

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from golden import tokenizer
from golden.blocks import Floats
from golden.models import Architecture

Positions = NDArray[np.int64]

_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_LAYER_MIXER = _MIXER | {"block_inject_weight": "inject"}
_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.down_proj": "ffn_down_exps",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{f"hyper_connection_mixer.{old}": f"output_hc_{new}" for old, new in _MIXER.items()},
    **{f"attn_hyper_connection.{old}": f"hc_attn_{new}" for old, new in _LAYER_MIXER.items()},
    **{f"mlp_hyper_connection.{old}": f"hc_ffn_{new}" for old, new in _LAYER_MIXER.items()},
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


def _tile_value_heads(config: Any, stem: str, positions: Positions) -> Positions:
    """In GGUF, value head j belongs to key head j mod the number of key heads."""
    if stem == "ssm_out":
        return _tile_value_heads(config, "attn_gate", positions.T).T
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    start = 2 * keys * config.linear_key_head_dim if stem in ("attn_qkv", "ssm_conv1d") else 0
    tiled = positions[start:].reshape(keys, values // keys, -1).swapaxes(0, 1)
    return np.concatenate([positions[:start], tiled.reshape(positions[start:].shape)])


def _pieces(architecture: Architecture, config: Any, name: str, positions: Positions) -> dict[str, Positions]:
    if name == "mlp.experts.gate_up_proj":
        return dict(zip(("ffn_gate_exps", "ffn_up_exps"), np.split(positions, 2, axis=1), strict=True))
    if name == "self_attn.indexer.index_qk_proj":
        parts = np.split(positions, [-config.indexer_head_dim])
        return dict(zip(("indexer.q_proj", "indexer.k_proj"), parts, strict=True))
    if name == "post_attention_layernorm":
        return {"post_attention_norm" if architecture.is_hybrid else "ffn_norm": positions}
    stem = _NAMES[name]
    if name.startswith("linear_attn.") and stem != "ssm_norm":
        positions = _tile_value_heads(config, stem, positions)
    if architecture.name == "llama" and stem in ("attn_q", "attn_k"):
        halves = positions.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        positions = halves.swapaxes(1, 2).reshape(positions.shape)
    return {stem: positions.squeeze()}


def tensors(architecture: Architecture, model: Any) -> Iterator[tuple[str, Floats, Positions]]:
    """Each GGUF tensor's name, the flat parameter that it comes from, and the place there of each of its values."""
    for full_name, parameter in model.named_parameters():
        values = parameter.detach().numpy().reshape(-1)
        positions = np.arange(values.size).reshape(parameter.shape)
        if "ngram_embedding" in full_name:
            yield "per_layer_token_embd.weight", values, positions
            continue
        match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(?:\.weight)?", full_name)
        assert match
        prefix = f"blk.{match[1]}." if match[1] else ""
        for stem, part in _pieces(architecture, model.config, match[2], positions).items():
            yield prefix + stem + {"ssm_a": "", "ssm_dt": ".bias"}.get(stem, ".weight"), values, part


def parameter_values(architecture: Architecture, name: str, stored: Floats) -> Floats:
    """Undoes the converter's arithmetic."""
    if name.endswith("ssm_a"):
        return np.log(-stored)
    return stored - 1 if architecture.is_hybrid and "norm" in name and "ssm_norm" not in name else stored


_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}


def add_settings(writer: gguf.GGUFWriter, architecture: Architecture, model: Any) -> None:
    config, prefix = model.config, f"{architecture.name}."
    for key, field in _COUNTS.items():
        if getattr(config, field, None):
            writer.add_uint32(prefix + key, getattr(config, field))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))

    if architecture.is_hybrid:
        is_attention = [kind != "linear_attention" for kind in config.layer_types]
        writer.add_uint32(prefix + "full_attention_interval", is_attention.index(True) + 1)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
        if architecture.name == "qwen4exp":
            ratios = [config.indexer_compress_ratio * flag for flag in is_attention]
            writer.add_array(prefix + "attention.compress_ratios", ratios)
            _add_ngram_settings(writer, prefix, model)


def _add_ngram_settings(writer: gguf.GGUFWriter, prefix: str, model: Any) -> None:
    layer = model.config.ple_layer_ids[0] - 1
    table = model.model.layers[layer].ple.ple_embedding
    writer.add_array(prefix + "ple.layers", [layer])
    writer.add_uint32(prefix + "ple.eos_token_id", table.eos_token_id)
    writer.add_uint32(prefix + "embedding_length_per_layer_input", table.ngram_embedding.embedding_dim)
    for key, values in (
        ("layer_multipliers", table.layer_multipliers),
        ("head_vocab_sizes", table.ngram_heads_vocab_sizes),
        ("head_offsets", table.ngram_heads_offsets),
    ):
        writer.add_key_value(f"{prefix}ple.{key}", values.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


def add_tokenizer(writer: gguf.GGUFWriter, architecture: Architecture, vocabulary: int) -> None:
    source = tokenizer.make_tokenizer(architecture.pre_tokenizer)
    kinds = [gguf.TokenType.NORMAL] * tokenizer.ORDINARY_TOKENS
    kinds += [gguf.TokenType.CONTROL] * len(tokenizer.CONTROL_TOKENS)
    kinds += [gguf.TokenType.USER_DEFINED] * len(tokenizer.MARKUP_TOKENS)
    kinds += [gguf.TokenType.UNUSED] * (vocabulary - len(kinds))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(architecture.pre_tokenizer)
    writer.add_token_list([source.id_to_token(token) or f"[PAD{token}]" for token in range(vocabulary)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(source.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.END_OF_TEXT)
    writer.add_eos_token_id(tokenizer.END_OF_TURN)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.CHAT_TEMPLATE)

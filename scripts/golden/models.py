"""The six architectures in transformers, with geometry unlike the published models', and their logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode

from golden.blocks import Floats
from golden.tokenizer import END_OF_TEXT


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    pre_tokenizer: str
    settings: dict[str, Any]

    @property
    def is_hybrid(self) -> bool:
        return "layer_types" in self.settings

    def build(self, **overrides: Any) -> Any:
        common = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 304, "max_position_embeddings": 4096}
        special = {"eos_token_id": END_OF_TEXT, "bos_token_id": END_OF_TEXT}
        config = transformers.AutoConfig.for_model(self.model_type, **(common | special | self.settings | overrides))
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def _attention(heads: int, kv_heads: int, width: int, **rope: Any) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": width, "rope_parameters": rope}


def _hybrid(layers: str, key_heads: int, value_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": len(layers),
        "layer_types": ["full_attention" if kind == "A" else "linear_attention" for kind in layers],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
_PARTIAL = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}

ARCHITECTURES = [
    Architecture(
        "llama",
        "llama",
        "smollm",
        _attention(6, 2, 64, rope_theta=5e4, **_LLAMA3)
        | {"hidden_size": 192, "intermediate_size": 256, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    ),
    Architecture(
        "qwen3",
        "qwen3",
        "qwen2",
        _attention(4, 2, 128, rope_theta=1e4, **_YARN) | {"intermediate_size": 224, "vocab_size": 301},
    ),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        "qwen2",
        _attention(8, 1, 64, rope_theta=1e6) | _experts(7, 2, 96) | {"norm_topk_prob": True},
    ),
    Architecture(
        "qwen35",
        "qwen3_5_text",
        "qwen35",
        _attention(4, 2, 256, rope_theta=1e7, **_PARTIAL)
        | _hybrid("GAG", key_heads=2, value_heads=4)
        | {"intermediate_size": 160, "tie_word_embeddings": True},
    ),
    Architecture(
        "qwen35moe",
        "qwen3_5_moe_text",
        "qwen35",
        _attention(3, 1, 256, rope_theta=1e5, **_PARTIAL, **_YARN)
        | _hybrid("GA", key_heads=2, value_heads=6)
        | _experts(13, 5, 32)
        | {"shared_expert_intermediate_size": 96},
    ),
    Architecture(
        "qwen4exp",
        "qwen4_exp_text",
        "qwen35",
        _attention(3, 1, 256, rope_theta=1e5, **_PARTIAL)
        | _hybrid("GGA", key_heads=2, value_heads=4)
        | _experts(7, 3, 64)
        | {"shared_expert_intermediate_size": 64, "output_gate_type": "sigmoid", "hc_lowrank": 32}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 40, "indexer_compress_ratio": 4}
        | {"ple_layer_ids": [2], "ple_embed_dim": 192, "heads_per_ngram": 3, "ngram_vocab_size_base": 100},
    ),
]


def random_tokens(rng: np.random.Generator, count: int, vocabulary: int) -> list[int]:
    """Token ids, among them the one that cuts n-grams: once alone and twice in a row."""
    tokens = rng.integers(0, vocabulary, count)
    tokens[[count // 4, count // 2, count // 2 + 1]] = END_OF_TEXT
    tokens[-2] = vocabulary - 1
    return [int(token) for token in tokens]


class _TieWatch(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Finds how close any choice of experts or blocks came to a tie."""

    margin = 1.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, torch.Tensor.topk):
            scores, chosen = args[0].movedim(kwargs.get("dim", -1), -1), args[1]
            if chosen < scores.shape[-1]:
                ranked = scores.sort(descending=True).values
                gaps = (ranked[..., chosen - 1] - ranked[..., chosen]) / ranked[..., 0]
                self.margin = min(self.margin, float(gaps.min()))
        return func(*args, **kwargs)


def logits_without_ties(model: Any, tokens: list[int]) -> Floats | None:
    """None if rounding in float32 might change a choice, so that no single answer is right."""
    watch = _TieWatch()
    with torch.no_grad(), watch:
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return np.asarray(logits, np.float32) if watch.margin > 1e-4 else None

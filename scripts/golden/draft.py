"""The MTP layer, which transformers lacks, in float64 on whole sequences. It shares no code with the engine."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from golden.blocks import Floats

Array = NDArray[Any]


def run_trunk(model: Any, tokens: list[int]) -> tuple[Array, Array]:
    """What the MTP layer takes from each position, and the logits: the streams before the final mixer, or the plain
    residual after the final norm."""
    seen = []
    has_streams = hasattr(model.model, "hyper_connection_mixer")
    last = model.model.hyper_connection_mixer if has_streams else model.model.norm
    hook = last.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0] if has_streams else output))
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    hook.remove()
    return seen[0].double().numpy().reshape(len(tokens), -1), logits.numpy()


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


class DraftLayer:
    def __init__(self, config: Any, weights: dict[str, Floats]) -> None:
        self.config = config
        self.streams = getattr(config, "hc_count", 1)
        own = f"blk.{config.num_hidden_layers}."
        self.w = {
            name.removeprefix(own).removesuffix(".weight"): values.astype(np.float64)
            for name, values in weights.items()
            if name.startswith(own) or not name.startswith("blk.")
        }

    def chain(self, hidden: Array, followers: list[int], logits: Array, depth: int) -> list[Array]:
        """The trunk's last logits, and those of each greedy draft after it."""
        rows = [logits]
        head = self.first_of("nextn.shared_head_head", "output", "token_embd")
        for _ in range(depth):
            followers = [*followers, int(rows[-1].argmax())]
            carried, head_input = self.forward(hidden, followers)
            hidden = np.concatenate([hidden, carried[-1:]])
            rows.append(head @ head_input[-1])
        return rows

    def forward(self, hidden: Array, followers: list[int]) -> tuple[Array, Array]:
        """What a further draft takes from each position, and the head's input."""
        count = len(followers)
        embedded = self.rms(self.first_of("nextn.embed_tokens", "token_embd")[followers], self.w["nextn.enorm"])
        streams = self.rms(hidden, self.w["nextn.hnorm"]).reshape(count, self.streams, -1)
        joined = np.concatenate([np.broadcast_to(embedded[:, None], streams.shape), streams], -1)
        residual = joined @ self.w["nextn.eh_proj"].T
        if self.streams > 1:
            for mixer, block in (("hc_attn", self.attention), ("hc_ffn", self.feed_forward)):
                x, normalized = self.read(residual, mixer)
                write_weights = 2 * sigmoid(normalized @ self.w[f"{mixer}_inject"].T / self.streams)
                residual = residual + write_weights[:, :, None] * block(x)[:, None]
            return residual.reshape(count, -1), self.read(residual, "nextn.hc_head")[0]
        residual = residual[:, 0]
        residual = residual + self.attention(self.rms(residual, self.w["attn_norm"]))
        residual = residual + self.feed_forward(self.rms(residual, self.w["post_attention_norm"]))
        finished = self.rms(residual, self.first_of("nextn.shared_head_norm", "output_norm"))
        return finished, finished

    def first_of(self, *names: str) -> Array:
        return next(self.w[name] for name in names if name in self.w)

    def rms(self, x: Array, gain: Array) -> Array:
        return np.asarray(gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config.rms_norm_eps))

    def read(self, residual: Array, mixer: str) -> tuple[Array, Array]:
        streams = self.rms(residual, self.w[f"{mixer}_norm"].reshape(self.streams, -1))
        normalized = streams.reshape(len(residual), -1)
        low = normalized @ self.w[f"{mixer}_down"].T / self.streams
        gates = sigmoid(low * sigmoid(low) @ self.w[f"{mixer}_up"].T)
        return (gates.reshape(streams.shape) * streams).mean(1), normalized

    def rope(self, heads: Array, positions: Array) -> Array:
        """Of [position, head, width]."""
        settings = self.config.rope_parameters
        base, pairs = settings["rope_theta"], int(self.config.head_dim * settings["partial_rotary_factor"]) // 2
        frequencies, magnitude = base ** (-np.arange(pairs) / pairs), 1.0
        if settings["rope_type"] == "yarn":
            turns = settings["original_max_position_embeddings"] / (2 * np.pi * np.array([32, 1]))
            low, high = pairs * np.log(turns) / np.log(base)
            low, high = max(0, np.floor(low)), min(2 * pairs - 1, np.ceil(high))
            ramp = np.clip((np.arange(pairs) - low) / (high - low), 0, 1)
            frequencies = frequencies * (1 - ramp + ramp / settings["factor"])
            magnitude += 0.1 * np.log(settings["factor"])
        turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * magnitude
        turned = turned * np.exp(1j * positions[:, None, None] * frequencies)
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    def selected(self, x: Array) -> Array:
        """Whether the indexer lets each position see each other."""
        count, size, width = len(x), self.config.indexer_compress_ratio, self.config.indexer_head_dim
        pooled = (x @ self.w["indexer.k_proj"].T)[: count // size * size].reshape(-1, size, width).mean(1)
        keys = self.rope(self.rms(pooled, self.w["indexer.k_norm"])[:, None], np.arange(len(pooled)) * size)[:, 0]
        queries = (x @ self.w["indexer.q_proj"].T).reshape(count, -1, width)
        queries = self.rope(self.rms(queries, self.w["indexer.q_norm"]), np.arange(count))
        scores = np.maximum(queries @ keys.T, 0).sum(1)
        allowed = np.ones((count, count), bool)
        for position in range(count):
            ranked = np.argsort(-scores[position, : (position + 1) // size], kind="stable")
            for block in ranked[self.config.indexer_budget // size :]:
                allowed[position, block * size : (block + 1) * size] = False
        return allowed

    def attention(self, x: Array) -> Array:
        count, width = len(x), self.config.head_dim
        positions = np.arange(count)
        queries, gates = np.split((x @ self.w["attn_q"].T).reshape(count, -1, 2 * width), 2, -1)
        keys, values = ((x @ self.w[name].T).reshape(count, -1, width) for name in ("attn_k", "attn_v"))
        queries = self.rope(self.rms(queries, self.w["attn_q_norm"]), positions)
        keys = self.rope(self.rms(keys, self.w["attn_k_norm"]), positions)
        keys, values = (np.repeat(heads, queries.shape[1] // heads.shape[1], 1) for heads in (keys, values))
        visible = np.tri(count, dtype=bool) & (self.selected(x) if "indexer.k_proj" in self.w else True)
        scores = np.where(visible, np.einsum("phi,shi->hps", queries, keys) / np.sqrt(width), -np.inf)
        mixed = np.einsum("hps,shi->phi", softmax(scores), values) * sigmoid(gates)
        return np.asarray(mixed.reshape(count, -1) @ self.w["attn_output"].T)

    def mlp(self, x: Array, suffix: str, *expert: int) -> Array:
        gate, up, down = (self.w[f"ffn_{part}{suffix}"][expert] for part in ("gate", "up", "down"))
        return np.asarray((x @ gate.T * sigmoid(x @ gate.T) * (x @ up.T)) @ down.T)

    def feed_forward(self, x: Array) -> Array:
        if "ffn_gate_inp" not in self.w:
            return self.mlp(x, "")
        logits = x @ self.w["ffn_gate_inp"].T
        last_chosen = np.sort(logits)[:, -self.config.num_experts_per_tok, None]
        shares = softmax(np.where(logits >= last_chosen, logits, -np.inf))
        routed = sum(shares[:, expert, None] * self.mlp(x, "_exps", expert) for expert in range(logits.shape[1]))
        return np.asarray(routed + sigmoid(x @ self.w["ffn_gate_inp_shexp"])[:, None] * self.mlp(x, "_shexp"))

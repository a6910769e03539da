#!/usr/bin/env python3
"""Write tests/data/golden: a tiny GGUF model of each architecture with the logits of transformers, and formats.gguf.
The hybrid models also get an MTP side file, with the logits of golden/draft.py.

Each tensor is drawn as random blocks of its format, and the decoded values are loaded into the transformers model, so
the float32 logits are exact for the file. Needs torch, transformers 5.17 and gguf.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from golden import draft, layout
from golden.blocks import FORMATS, Bytes, Floats, Format
from golden.models import ARCHITECTURES, Architecture, logits_without_ties, random_tokens

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/golden"
NUM_TOKENS = 136  # Past two chunks of 64, and past the sparse attention's budget.
NUM_DRAFT_CASES = 6

# Published files keep these matrices in the wide formats.
PRECISE_MATRICES = ("gate_inp", "ssm_alpha", "ssm_beta", "inject", "indexer.k")
# How much a matrix scales its input, where that is not 1. A louder Gated DeltaNet would magnify rounding errors.
GAINS = {"token_embd": 16, "gate_inp": 2, "ssm_out": 0.5}


def _cycle(names: str) -> Iterator[Format]:
    return itertools.cycle(FORMATS[name] for name in names.split())


class FormatDealer:
    """Deals out the formats in turn. The large matrices get the narrow ones, which keeps the files small."""

    def __init__(self) -> None:
        self.precise = _cycle("BF16 F16 Q8_0 F32")
        self.large = _cycle("IQ3_S Q2_K IQ1_M IQ2_XS Q4_K IQ2_XXS Q3_K IQ1_S IQ3_XXS Q2_0 IQ2_S IQ4_XS")
        self.small = _cycle("Q6_K IQ2_S Q5_K IQ3_S Q4_K Q8_0 IQ4_XS Q3_K IQ3_XXS")
        self.short_rows = _cycle("Q2_0 IQ4_NL Q5_1 Q4_0 Q2_0 Q5_0 Q4_1")
        self.used: set[str] = set()

    def deal(self, name: str, shape: tuple[int, ...]) -> Format:
        if any(part in name for part in PRECISE_MATRICES):
            choices = self.precise
        elif shape[-1] % 256 != 0:
            choices = self.short_rows
        else:
            choices = self.large if math.prod(shape) > 100_000 else self.small
        chosen = next(entry for entry in choices if shape[-1] % entry.block[0] == 0)
        self.used.add(chosen.name)
        return chosen


def add_blocks(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], entry: Format, blocks: Bytes) -> None:
    type_id: Any = entry.id
    writer.add_tensor(name, blocks.view(np.int8), raw_shape=shape, raw_dtype=type_id)


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def draft_shapes(architecture: Architecture, config: Any, trunk: dict[str, Floats]) -> dict[str, tuple[int, ...]]:
    """An attention layer like the model's, with the variations that files may have."""
    like = f"blk.{next(i for i, kind in enumerate(config.layer_types) if kind != 'linear_attention')}."
    shapes = {name.removeprefix(like): values.shape for name, values in trunk.items() if name.startswith(like)}
    width = config.hidden_size
    own = {"enorm": (width,), "hnorm": (width * getattr(config, "hc_count", 1),), "eh_proj": (width, 2 * width)}
    if architecture.name == "qwen4exp":  # With more experts than the model, as when that is pruned.
        own |= {f"hc_head_{part}": trunk[f"output_hc_{part}.weight"].shape for part in ("norm", "down", "up")}
        for name in shapes:
            if name.endswith(("_exps.weight", "gate_inp.weight")):
                shapes[name] = (shapes[name][0] + 2, *shapes[name][1:])
    elif architecture.name == "qwen35moe":
        own["shared_head_norm"] = (width,)
    else:
        own |= dict.fromkeys(("embed_tokens", "shared_head_head"), (config.vocab_size, width))
    return shapes | {f"nextn.{stem}.weight": shape for stem, shape in own.items()}


def write_draft_file(
    architecture: Architecture, model: Any, trunk: dict[str, Floats], rng: np.random.Generator
) -> dict[str, Floats]:
    writer = gguf.GGUFWriter(FOLDER / f"{architecture.name}.draft.gguf", architecture.name)
    layout.add_settings(writer, architecture, model)
    writer.kv_data[0][f"{architecture.name}.block_count"].value += 1
    writer.add_uint32(f"{architecture.name}.nextn_predict_layers", 1)
    weights = {}
    for stem, shape in draft_shapes(architecture, model.config, trunk).items():
        name = f"blk.{model.config.num_hidden_layers}.{stem}"
        if len(shape) == 1:
            drawn = rng.uniform(0.6, 1.6, shape) if "norm" in name else rng.normal(0, 0.1, shape)
            weights[name] = drawn.astype(np.float32)
            writer.add_tensor(name, weights[name])
        else:
            entry = FORMATS["Q2_0" if math.prod(shape) > 100_000 and shape[-1] % 64 == 0 else "Q4_0"]
            blocks = entry.random(rng, math.prod(shape), 1 / math.sqrt(shape[-1]))
            add_blocks(writer, name, shape, entry, blocks)
            weights[name] = entry.decode(blocks).reshape(shape)
    save(writer)
    return weights


def write_draft_logits(architecture: Architecture, model: Any, weights: dict[str, Floats], tokens: list[int]) -> None:
    """Row i has the logits of draft i % 3 + 1 after a prompt of the i-th length, with every token chosen greedily."""
    layer = draft.DraftLayer(model.config, weights)
    hidden, logits = draft.run_trunk(model, tokens)
    lengths: list[int] = []
    rows: list[Floats] = []
    for length in range(3, NUM_TOKENS):
        if len(rows) == NUM_DRAFT_CASES or (lengths and length < lengths[-1] + 15):
            continue
        chain = layer.chain(hidden[:length], tokens[1:length], logits[length - 1], len(rows) % 3 + 1)
        # Rounding to 8 bits must not change a token.
        if all(np.diff(np.sort(row)[-2:])[0] > 0.25 for row in chain[:-1]):
            lengths.append(length)
            rows.append(chain[-1].astype(np.float32))
    assert len(rows) == NUM_DRAFT_CASES
    (FOLDER / f"{architecture.name}.draft.tokens").write_text(" ".join(map(str, lengths)) + "\n")
    np.save(FOLDER / f"{architecture.name}.draft.logits.npy", np.stack(rows))


def write_model(architecture: Architecture, seed: int, dealer: FormatDealer) -> None:
    rng = np.random.default_rng(seed)
    model = architecture.build()
    writer = gguf.GGUFWriter(FOLDER / f"{architecture.name}.gguf", architecture.name)
    writer.add_name(f"Synthetic {architecture.name}")
    layout.add_settings(writer, architecture, model)
    layout.add_tokenizer(writer, architecture, model.config.vocab_size)

    previous = FORMATS["F32"]
    weights = {}
    for name, parameter, positions in layout.tensors(architecture, model):
        shape = positions.shape
        if len(shape) == 1 or "conv1d" in name:
            if "norm" in name:
                drawn = rng.uniform(0.6, 1.6, shape)
            elif name.endswith("ssm_a"):
                drawn = -np.exp(rng.uniform(-4, -0.5, shape))
            else:
                drawn = rng.normal(0, 0.1 if "gate_inp" in name else 0.5, shape)
            stored = drawn.astype(np.float32)
            writer.add_tensor(name, stored)
        else:
            # A layer's expert gate and up share their format, as in the published files.
            entry = previous if "ffn_up_exps" in name else dealer.deal(name, shape)
            gain = next((gain for part, gain in GAINS.items() if part in name), 1)
            blocks = entry.random(rng, positions.size, gain / math.sqrt(shape[-1]))
            add_blocks(writer, name, shape, entry, blocks)
            stored, previous = entry.decode(blocks).reshape(shape), entry
        weights[name] = stored
        parameter[positions] = layout.parameter_values(architecture, name, stored)
    save(writer)

    logits = None
    while logits is None:
        tokens = random_tokens(rng, NUM_TOKENS, model.config.vocab_size)
        logits = logits_without_ties(model, tokens)
    (FOLDER / f"{architecture.name}.tokens").write_text(" ".join(map(str, tokens)) + "\n")
    np.save(FOLDER / f"{architecture.name}.logits.npy", logits)
    if architecture.is_hybrid:
        weights |= write_draft_file(architecture, model, weights, rng)
        write_draft_logits(architecture, model, weights, tokens)


def write_formats() -> None:
    """For each format a tensor TYPE, in which every codebook entry occurs, and its decoding TYPE.expected."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(FOLDER / "formats.gguf", "formats")
    for entry in FORMATS.values():
        rows = max(8, (1 << entry.codebook.index_bits) // entry.codebook.groups) if entry.codebook else 8
        # The last two rows have subnormal scales.
        blocks = np.concatenate([entry.random(rng, rows * 256, 1), entry.random(rng, 2 * 256, 1e-4)])
        expected = entry.decode(blocks).reshape(-1, 256)
        add_blocks(writer, entry.name, expected.shape, entry, blocks)
        writer.add_tensor(f"{entry.name}.expected", expected)
    save(writer)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_formats()
    dealer = FormatDealer()
    for seed, architecture in enumerate(ARCHITECTURES, start=1):
        write_model(architecture, seed, dealer)
    assert dealer.used == set(FORMATS), "the models must use every format"


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write tests/data/golden: a tiny GGUF model of each architecture with the logits of transformers, and formats.gguf.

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

from golden import layout
from golden.blocks import FORMATS, Bytes, Format
from golden.models import ARCHITECTURES, Architecture, logits_without_ties, random_tokens

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/golden"
NUM_TOKENS = 136  # Past two chunks of 64, and past the sparse attention's budget.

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


def write_model(architecture: Architecture, seed: int, dealer: FormatDealer) -> None:
    rng = np.random.default_rng(seed)
    model = architecture.build()
    writer = gguf.GGUFWriter(FOLDER / f"{architecture.name}.gguf", architecture.name)
    writer.add_name(f"Synthetic {architecture.name}")
    layout.add_settings(writer, architecture, model)
    layout.add_tokenizer(writer, architecture, model.config.vocab_size)

    previous = FORMATS["F32"]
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
        parameter[positions] = layout.parameter_values(architecture, name, stored)
    save(writer)

    logits = None
    while logits is None:
        tokens = random_tokens(rng, NUM_TOKENS, model.config.vocab_size)
        logits = logits_without_ties(model, tokens)
    (FOLDER / f"{architecture.name}.tokens").write_text(" ".join(map(str, tokens)) + "\n")
    np.save(FOLDER / f"{architecture.name}.logits.npy", logits)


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

"""Random blocks of every weight format, and their decoding by the gguf package."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

Q2_0_ID = 42  # The gguf package does not know this format yet.


@dataclass(frozen=True)
class Codebook:
    """Where the index of a block's group `i` lies: a low byte, and any higher bits elsewhere."""

    index_bits: int
    groups: int
    low_byte: Callable[[int], int]
    high_bit: Callable[[int], int] = lambda _: 0


@dataclass(frozen=True)
class Format:
    name: str
    scale_at: int = 0  # The byte at which the block's half-precision scale starts.
    offset_at: int | None = None  # The same for a second factor, which shifts the weights.
    codebook: Codebook | None = None

    @property
    def id(self) -> int:
        return Q2_0_ID if self.name == "Q2_0" else int(gguf.GGMLQuantizationType[self.name])

    @property
    def block(self) -> tuple[int, int]:
        """The weights and the bytes in a block."""
        return (64, 18) if self.name == "Q2_0" else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(self.id)]

    def decode(self, blocks: Bytes) -> Floats:
        if self.name != "Q2_0":
            return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType(self.id)), np.float32)
        codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3).reshape(-1, 64)
        return np.asarray(blocks[:, :2].view(np.float16) * (codes - 1).astype(np.float32), np.float32)

    def random(self, rng: np.random.Generator, count: int, rms: float) -> Bytes:
        """Blocks that hold `count` weights near that size: random bytes, around scales of either sign."""
        weights, size = self.block
        if weights == 1:
            values = rng.normal(0, rms, (count, 1)).astype(np.float32)
            return np.asarray(gguf.quantize(values, gguf.GGMLQuantizationType(self.id))).view(np.uint8)
        blocks = rng.integers(0, 256, (count // weights, size), np.uint8)
        if self.codebook:
            _cycle_through(self.codebook, rng, blocks)
        ones, zeros = np.ones(len(blocks)), np.zeros(len(blocks))
        centring = zeros
        if self.offset_at is not None:
            mean_level = self.decode(self._with_scales(blocks, ones, zeros)).mean(axis=1)
            centring = -mean_level / self.decode(self._with_scales(blocks, zeros, ones)).mean(axis=1)
        levels = self.decode(self._with_scales(blocks, ones, centring))
        scales = rms / levels.std() * rng.uniform(0.5, 1.4, len(blocks)) * rng.choice([-1, 1], len(blocks))
        return self._with_scales(blocks, scales, scales * centring)

    def _with_scales(self, blocks: Bytes, scales: NDArray[np.float64], offsets: NDArray[np.float64]) -> Bytes:
        result = blocks.copy()
        words = result.view(np.uint16)
        bits = scales.astype(np.float16).view(np.uint16)
        if self.name == "IQ1_M":  # Its scale is spread over the top nibbles of the last four words.
            words[:, -4:] = words[:, -4:] & 0x0FFF | bits[:, None] >> np.array([0, 4, 8, 12], np.uint16) << 12
        else:
            words[:, self.scale_at // 2] = bits
        if self.offset_at is not None:
            words[:, self.offset_at // 2] = offsets.astype(np.float16).view(np.uint16)
        return result


def _cycle_through(codebook: Codebook, rng: np.random.Generator, blocks: Bytes) -> None:
    """Rewrites the indices so that every entry occurs, if there are groups enough."""
    indices = rng.permutation(len(blocks) * codebook.groups).reshape(len(blocks), -1)
    bits = np.unpackbits(blocks, axis=1, bitorder="little")
    for group in range(codebook.groups):
        for bit in range(codebook.index_bits):
            position = 8 * codebook.low_byte(group) + bit if bit < 8 else codebook.high_bit(group) + bit - 8
            bits[:, position] = indices[:, group] >> bit & 1
    blocks[:] = np.packbits(bits, axis=1, bitorder="little")


FORMATS = {
    entry.name: entry
    for entry in (
        *(Format(name) for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q2_0", "IQ4_NL", "IQ4_XS")),
        *(Format(name, offset_at=2) for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")),
        Format("Q2_K", scale_at=80, offset_at=82),
        Format("Q3_K", scale_at=108),
        Format("Q6_K", scale_at=208),
        Format("IQ3_S", codebook=Codebook(9, 64, lambda i: 2 + i, lambda i: 8 * 66 + i)),
        Format("IQ3_XXS", codebook=Codebook(8, 64, lambda i: 2 + i)),
        Format("IQ2_S", codebook=Codebook(10, 32, lambda i: 2 + i, lambda i: 8 * 66 + 2 * i)),
        Format("IQ2_XS", codebook=Codebook(9, 32, lambda i: 2 + 2 * i, lambda i: 8 * 3 + 16 * i)),
        Format("IQ2_XXS", codebook=Codebook(8, 32, lambda i: 2 + 8 * (i // 4) + i % 4)),
        Format("IQ1_S", codebook=Codebook(11, 32, lambda i: 2 + i, lambda i: 8 * 34 + 16 * (i // 4) + 3 * (i % 4))),
        Format("IQ1_M", codebook=Codebook(11, 32, lambda i: i, lambda i: 8 * 32 + 4 * i)),
    )
}

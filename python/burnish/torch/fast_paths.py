"""Takes apart the opaque kernel that nn.TransformerEncoderLayer calls for inference under torch.compile."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # a mask_type: [batch, keys]. The others broadcast against the scores as they are.


def _encoder_layer(x: Tensor, width: int, heads: int, *operands: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    into_heads, out_of_heads, (gelu, norm_first, epsilon) = operands[:2], operands[2:4], operands[4:7]
    norms, first, second = (operands[7:9], operands[9:11]), operands[11:13], operands[13:15]
    mask, mask_type = (*operands[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in F.linear(y, *into_heads).chunk(3, -1))
        scores = (q * (width // heads) ** -0.5) @ k.transpose(-2, -1)
        if mask is not None:  # the kernel leaves out each position where it is not 0
            scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -torch.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *out_of_heads)

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(y, *first)), *second)

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


DECOMPOSITIONS: dict[Any, Any] = {torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer}

"""Point Transformer V3 and Sonata's variant of it, with the published parameter names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from .. import nn, ops
from ..core.curves import CURVES, highest_cell, without_negatives
from ..core.tensor import SparseTensor, sparse
from ..core.types import chance, choice, integer
from ..extend import Coordinates, link_down
from ..kernels import plan_ahead, to_numpy
from ..nn.transformer import MakeNorm
from .registry import MAX_DEPTH, register_model

_HEAD_SIZE, _PATCH_SIZE = 16, 128  # of a run's network


class _Level(NamedTuple):
    """How the blocks of one level cut it into patches, and the stride that led to it."""

    curves: list[str]
    depth: int
    stride: int


class _Block(nn.TransformerBlock):
    """A transformer block after a convolution, which is what tells it the positions."""

    def __init__(self, attention: Module, norm: MakeNorm, **options: Any) -> None:
        super().__init__(attention, norm=norm, **options)
        width = attention.channels
        self.cpe = [nn.SubmConv3d(width, width), nn.Linear(width, width), norm(width)]

    def __call__(self, x: SparseTensor, *context: Any, **options: Any) -> SparseTensor:
        """The convolution reads the one ``context``, if there is one, in place of x."""
        conv, linear, norm = self.cpe
        return super().__call__(x + norm(linear(conv(context[0] if context else x))), **options)


class _Parts(Module):
    """Layers under given names."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        for name, part in parts.items():
            setattr(self, name, part)


class _Stage(_Parts):
    def __init__(self, blocks: Sequence[_Block], **parts: Module) -> None:
        super().__init__(**parts, **{f"block{i}": block for i, block in enumerate(blocks)})
        self.count = len(blocks)

    def __call__(self, x: SparseTensor, level: _Level, *first_reads: SparseTensor) -> SparseTensor:
        for i in range(self.count):
            curve = level.curves[i % len(level.curves)]
            x = self[f"block{i}"](x, *(() if i else first_reads), curve=curve, depth=level.depth)
        return x


def _sizes(values: Sequence[int], name: str, count: int, least: int = 1) -> list[int]:
    if not isinstance(values, Sequence) or len(values) != count:
        raise ValueError(f"{name} must have {count} entries to go with enc_depths, got {values!r}")
    return [integer(value, name, least) for value in values]


def _ramps(top: float, depths: Sequence[int]) -> list[list[float]]:
    """Stochastic depth's rates, which rise over all blocks, stage by stage."""
    integer(max(depths, default=0), "a stage's depth", 0, MAX_DEPTH)
    rates = np.linspace(0, top, sum(depths))
    return [part.tolist() for part in np.split(rates, np.cumsum(depths)[:-1])]


@register_model("ptv3")
class PointTransformerV3(Module):
    """A U-Net of attention blocks over patches along space-filling curves.

    It maps a three-dimensional tensor to one on the same rows, of ``out_channels`` features. The
    result depends on where the origin is: a batch that reaches below 0 on an axis is moved up to
    0, and other coordinates are taken as they are. In evaluation mode it is deterministic. The
    arguments are the reference's, and an ``enc_`` or ``dec_`` one has an entry for each stage,
    finest first.

    Args:
        in_channels: The channels of the input.
        order: The curves that a stage's blocks take in turn; see ``ops.curve_codes``.
        stride: Each pooling's stride. For ``'v3'`` it is a power of two.
        enc_depths: The blocks of each encoder stage.
        enc_channels: Their channels.
        enc_num_head: Their heads.
        enc_patch_size: Their rows to a patch.
        dec_depths: The blocks of each decoder stage, of which there is one fewer.
        dec_channels: Their channels.
        dec_num_head: Their heads.
        dec_patch_size: Their rows to a patch, which must be the encoder's.
        mlp_ratio: How many times wider each MLP is in the middle.
        qkv_bias: Whether the map to queries, keys and values has a bias.
        qk_scale: What multiplies each dot product, if not ``head_size ** -0.5``.
        attn_drop: Dropout on the attention weights.
        proj_drop: Dropout after attention and in the MLPs.
        drop_path: The highest rate of stochastic depth.
        pre_norm: Whether norms come before their branch, or after its sum.
        shuffle_orders: Whether training shuffles the curves of every level at every step.
        enable_rpe: Whether scores gain a learned position bias. It needs ``enable_flash=False``.
        enable_flash: If False, patches shrink to the rows of the smallest batch. The same kernel
            runs either way.
        upcast_attention: Has no effect, since scores are always float32.
        upcast_softmax: Likewise.
        cls_mode: Leave out the decoder, and give the coarsest level.
        pdnorm_bn: Whether the weights have one batch norm for each data set. The model holds one,
            which ``interop.load_state_dict`` picks by its ``condition``.
        pdnorm_ln: Likewise for the layer norms.
        pdnorm_decouple: Whether those norms differ between data sets.
        pdnorm_adaptive: Must be False: norms that read a prompt are not built.
        pdnorm_affine: Whether those norms have a weight and a bias.
        pdnorm_conditions: The names of the data sets.
        layer_scale: If given, each branch has a learned scale that starts at this.
        traceable: Has no effect; ``stages`` gives every level.
        mask_token: Whether to hold ``embedding.mask_token``, which stands in for masked rows.
        enc_mode: Sonata's name for ``cls_mode``.
        freeze_encoder: Whether the stem and the encoder start frozen.
        variant: ``'v3'``, or ``'sonata'``: a linear stem, layer norms throughout, any stride.
        spare_cell: Whether a curve's depth is the bits of the largest coordinate plus one, as in
            Pointcept's main repository. ``'sonata'`` always does so.

    Attributes:
        out_channels: The channels of the result.
    """

    segmenter = "PointTransformerSegmenter"
    """The model that a run builds when it is given this one's name."""

    def __init__(
        self,
        in_channels: int = 6,
        order: str | Sequence[str] = CURVES,
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (1024, 1024, 1024, 1024, 1024),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (1024, 1024, 1024, 1024),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.3,
        pre_norm: bool = True,
        shuffle_orders: bool = True,
        enable_rpe: bool = False,
        enable_flash: bool = True,
        upcast_attention: bool = False,
        upcast_softmax: bool = False,
        cls_mode: bool = False,
        pdnorm_bn: bool = False,
        pdnorm_ln: bool = False,
        pdnorm_decouple: bool = True,
        pdnorm_adaptive: bool = False,
        pdnorm_affine: bool = True,
        pdnorm_conditions: Sequence[str] = ("ScanNet", "S3DIS", "Structured3D"),
        *,
        layer_scale: float | None = None,
        traceable: bool = False,
        mask_token: bool = False,
        enc_mode: bool = False,
        freeze_encoder: bool = False,
        variant: str = "v3",
        spare_cell: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.variant, count = choice(variant, ("v3", "sonata"), "variant"), max(len(enc_depths), 1)
        sonata = variant == "sonata"
        self.order = tuple(
            choice(c, CURVES, "order") for c in ([order] if isinstance(order, str) else order)
        )
        self.stride = tuple(_sizes(stride, "stride", count - 1))
        self.in_channels, self.cls_mode = (
            integer(in_channels, "in_channels", 1),
            cls_mode or enc_mode,
        )
        self.shuffle_orders, self.spare_cell = bool(shuffle_orders), sonata or bool(spare_cell)
        self.pdnorm_conditions = tuple(pdnorm_conditions)
        if not self.order:
            raise ValueError("order must name at least one curve")
        if not sonata and any(step & (step - 1) for step in self.stride):
            raise ValueError(
                f"stride must hold powers of two unless variant='sonata', got {stride}"
            )
        if enable_rpe and enable_flash:
            raise ValueError("enable_rpe needs enable_flash=False, as in the reference")
        if pdnorm_adaptive and (pdnorm_bn or pdnorm_ln):
            raise ValueError("pdnorm_adaptive is not supported: it needs a prompt from outside")

        layer_norm = partial(nn.LayerNorm, affine=pdnorm_affine or not pdnorm_ln)
        batch_norm = partial(
            nn.BatchNorm, eps=1e-3, momentum=0.01, affine=pdnorm_affine or not pdnorm_bn
        )
        norm: MakeNorm = layer_norm if sonata else batch_norm

        def block(width: int, heads: int, patch_size: int, rate: float) -> _Block:
            attention = nn.PatchAttention(
                width,
                heads,
                patch_size,
                shrink=not enable_flash,
                position_bias=enable_rpe,
                qkv_bias=qkv_bias,
                scale=qk_scale or None,
                attention_dropout=attn_drop,
                dropout=proj_drop,
            )
            return _Block(
                attention,
                layer_norm,
                mlp_ratio=mlp_ratio,
                dropout=proj_drop,
                drop_path=rate,
                pre_norm=pre_norm,
                layer_scale=layer_scale,
            )

        widths = _sizes(enc_channels, "enc_channels", count)
        patches = _sizes(enc_patch_size, "enc_patch_size", count)
        heads = _sizes(enc_num_head, "enc_num_head", count)
        rates = _ramps(chance(drop_path, "drop_path"), _sizes(enc_depths, "enc_depths", count, 0))
        self.embedding = self._embedding(widths[0], norm, mask_token)
        self.enc, self.out_channels = _Parts(), widths[-1]
        for s in range(count):
            blocks = [block(widths[s], heads[s], patches[s], rate) for rate in rates[s]]
            self.enc[f"enc{s}"] = stage = _Stage(blocks)
            if s:
                stage.down = nn.SerializedPooling(
                    widths[s - 1], widths[s], stride[s - 1], norm=norm
                )
        if freeze_encoder:
            self.freeze()
        if self.cls_mode:
            return

        if _sizes(dec_patch_size, "dec_patch_size", count - 1) != patches[:-1]:
            raise ValueError(
                f"dec_patch_size must be the encoder's, {patches[:-1]}, whose patches the "
                f"reference reuses; got {dec_patch_size}"
            )
        ups = [*_sizes(dec_channels, "dec_channels", count - 1), widths[-1]]
        heads = _sizes(dec_num_head, "dec_num_head", count - 1)
        rates = _ramps(drop_path, _sizes(dec_depths, "dec_depths", count - 1, 0))
        self.dec, self.out_channels = _Parts(), ups[0]
        for s in range(count - 1):
            blocks = [block(ups[s], heads[s], patches[s], rate) for rate in reversed(rates[s])]
            up = nn.SerializedUnpooling(ups[s + 1], widths[s], ups[s], norm=norm)
            self.dec[f"dec{s}"] = _Stage(blocks, up=up)

    def _embedding(self, width: int, norm: MakeNorm, mask_token: bool) -> Module:
        if self.variant == "sonata":
            stem = _Parts(linear=nn.Linear(self.in_channels, width), norm=norm(width))
        else:
            conv = nn.SubmConv3d(self.in_channels, width, kernel_size=5, bias=False)
            stem = _Parts(conv=conv, norm=norm(width))
        return _Parts(stem=stem, **({"mask_token": mx.zeros((1, width))} if mask_token else {}))

    def _levels(self, given: Coordinates) -> list[tuple[Coordinates, int, int]]:
        """Each level's cells, the depth of its curves, and the stride from the level above."""
        given.check_dimension(3, "Point Transformer V3")
        cells = given
        if given.cached("_negative", lambda: given.rows.min(initial=0) < 0):
            given.distinct_rows  # noqa: B018 (so that a repeat is reported as it was given)
            cells = given.cached(
                "_not negative", lambda: Coordinates.trusted(without_negatives(given), given.stride)
            )
        depth = (highest_cell(cells) + self.spare_cell).bit_length()
        levels = [(cells, depth, 1)]
        for stride in self.stride:
            if self.variant == "sonata":
                cells = cells.parents(stride)
                depth = (highest_cell(cells) + 1).bit_length()
            else:  # a cloud that is too small to be halved so often is left as it is
                stride = stride if stride.bit_length() - 1 <= depth else 1
                cells, depth = cells.parents(stride), depth - stride.bit_length() + 1
            levels.append((cells, depth, stride))
        return levels

    def _curves(self) -> list[str]:
        if not (self.training and self.shuffle_orders):
            return list(self.order)
        return [self.order[i] for i in to_numpy(mx.random.permutation(len(self.order)))]

    def prepare(self, x: SparseTensor) -> None:
        """Build the coordinate sets, tables and patches that a pass over ``x`` needs.

        They are kept with ``x``. The work is all on the CPU, so a loader thread can do it.
        """
        for s, (cells, depth, _) in enumerate(self._levels(x.coordinates)):
            if s == 0 and "conv" in self.embedding.stem:
                plan_ahead(link_down(cells, self.embedding.stem.conv.spec).table)
            if block := self.enc[f"enc{s}"].get("block0"):
                plan_ahead(link_down(cells, block.cpe[0].spec).table)
                size, shrink = block.attn.patch_size, block.attn.shrink
                for curve in self.order:
                    ops.patch_groups(cells, size, curve, depth=depth, shrink=shrink)

    def stages(self, x: SparseTensor, mask: mx.array | None = None) -> dict[str, SparseTensor]:
        """The result of every stage in running order, as ``'enc0'``, ``'enc1'`` ... ``'dec0'``.

        The finest level has the rows of ``x``, in their order. All coordinates are as the model
        sees them, so moved if they were negative.

        Args:
            x: A tensor of ``in_channels``.
            mask: ``(N,)`` booleans; ``mask_token`` replaces the stem's result on those rows.
        """
        if sparse(x).channels != self.in_channels:
            raise ValueError(f"the model takes {self.in_channels} channels, but x has {x.channels}")
        found, stem = self._levels(x.coordinates), self.embedding.stem
        levels = [_Level(self._curves(), depth, stride) for _, depth, stride in found]
        first: Callable[[SparseTensor], SparseTensor] = (
            stem.linear if "linear" in stem else stem.conv
        )
        x = ops.gelu(stem.norm(first(x.moved_to(found[0][0], x.values))))
        if mask is not None:
            if "mask_token" not in self.embedding or mask.shape != (len(x.coordinates),):
                raise ValueError("a mask needs mask_token=True, and one boolean for each row")
            token = self.embedding.mask_token.astype(x.dtype)
            x = x.with_values(mx.where(mask[:, None], token, x.values))
        results = {}
        for s, level in enumerate(levels):
            stage = self.enc[f"enc{s}"]
            results[f"enc{s}"] = x = stage(stage.down(x, level.stride) if s else x, level)
        for s in () if self.cls_mode else reversed(range(len(levels) - 1)):
            stage = self.dec[f"dec{s}"]
            own, coarse = stage.up.branches(x, results[f"enc{s}"])
            # V3's weights were trained with the first convolution reading the skip branch alone.
            reads = [own] if self.variant == "v3" else []
            results[f"dec{s}"] = x = stage(own + coarse, levels[s], *reads)
        return results

    def __call__(self, x: SparseTensor, mask: mx.array | None = None) -> SparseTensor:
        """With ``cls_mode``, the coarsest level in the reference's order of rows."""
        *_, y = self.stages(x, mask).values()
        if not (self.cls_mode and self.stride):
            return x.with_values(y.values)
        if self.variant == "sonata":
            return ops.prune(y, np.lexsort(y.coordinates.rows.T[::-1]))
        depth = self._levels(x.coordinates)[-1][1]
        return ops.prune(y, ops.curve_order(y, self.order[0], depth=depth))


@register_model(task="segmentation")
class PointTransformerSegmenter(Module):
    """``PointTransformerV3`` as ``backbone``, then ``seg_head``, which scores each row.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores for each row.
        **options: The other arguments of ``PointTransformerV3``.
    """

    def __init__(self, in_channels: int, out_channels: int, **options: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.backbone = PointTransformerV3(in_channels, **options)
        if self.backbone.cls_mode:
            raise ValueError("a segmenter needs the decoder, which cls_mode and enc_mode leave out")
        self.seg_head = nn.Linear(
            self.backbone.out_channels, integer(out_channels, "out_channels", 1)
        )

    @staticmethod
    def config_from_widths(widths: Sequence[int], depth: int) -> dict[str, Any]:
        """The constructor's arguments for a run's settings. Its defaults have 46 million weights.

        Args:
            widths: The channels of each level.
            depth: The blocks of each stage.
        """
        config: dict[str, Any] = {
            "stride": [2] * (len(widths) - 1),
            "drop_path": 0.0,
            "mlp_ratio": 2,
        }
        for side, channels in (("enc", widths), ("dec", widths[:-1])):
            config |= {
                f"{side}_channels": list(channels),
                f"{side}_depths": [depth] * len(channels),
                f"{side}_num_head": [1 if c % _HEAD_SIZE else c // _HEAD_SIZE for c in channels],
                f"{side}_patch_size": [_PATCH_SIZE] * len(channels),
            }
        return config

    def prepare(self, x: SparseTensor) -> None:
        """As ``PointTransformerV3.prepare``."""
        self.backbone.prepare(x)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self.seg_head(self.backbone(x))

"""Curves, attention and Point Transformer V3 in plain Python and float64 NumPy."""

import numpy as np
from scipy.special import erf, softmax


def curve_code(cell, curve, depth):
    cell = [int(value) for value in cell]
    if "trans" in curve:
        cell[:2] = cell[:2][::-1]
    for level in range(depth - 1, 0, -1) if "hilbert" in curve else ():
        low = 2**level - 1
        for axis in range(len(cell)):
            if cell[axis] >> level & 1:
                cell[0] ^= low
            else:
                cell[0], cell[axis] = (
                    cell[0] & ~low | cell[axis] & low,
                    cell[axis] & ~low | cell[0] & low,
                )
    bits = [value >> level & 1 for level in reversed(range(depth)) for value in cell]
    bits = np.cumsum(bits, dtype=int) % 2 if "hilbert" in curve else bits
    return sum(int(bit) << i for i, bit in enumerate(reversed(bits)))


def patches(coords, size, curve, depth, shrink=False):
    """Each patch's queries and keys."""
    clouds = [np.flatnonzero(coords[:, 0] == batch) for batch in np.unique(coords[:, 0])]
    size = min(size, *map(len, clouds)) if shrink else size
    for rows in clouds:
        rows = sorted(rows, key=lambda row: curve_code(coords[row, 1:], curve, depth))
        for first in range(0, len(rows), size):
            yield rows[first : first + size], rows[: first + size][-size:]


def attention(q, k, v, groups, scale=None, table=None, cells=None):
    out = np.zeros((*q.shape[:2], v.shape[2]))
    for queries, keys in groups:
        if len(queries) and len(keys):
            scores = np.einsum("qhc,khc->qkh", q[queries], k[keys]) * (scale or q.shape[2] ** -0.5)
            for axis, biases in enumerate(() if table is None else table):
                apart, reach = (
                    cells[0][queries, axis, None] - cells[1][keys, axis],
                    len(biases) // 2,
                )
                scores = scores + biases[np.clip(apart, -reach, reach) + reach]
            out[queries] = np.einsum("qkh,khc->qhc", softmax(scores, axis=1), v[keys])
    return out


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


class PointTransformer:
    """Every stage's coordinates and features, from the model's parameters and arguments."""

    def __init__(self, parameters, **arguments):
        self.p, self.a = parameters, arguments
        self.sonata = arguments.get("variant") == "sonata"

    def linear(self, name, x):
        return x @ self.p[f"{name}.weight"].T + self.p.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if f"{name}.running_mean" in self.p:
            x = (x - self.p[f"{name}.running_mean"]) / np.sqrt(self.p[f"{name}.running_var"] + 1e-3)
        else:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * self.p[f"{name}.weight"] + self.p[f"{name}.bias"]

    def conv(self, name, coords, x):
        weight = self.p[f"{name}.weight"]
        out = np.zeros((len(x), len(weight))) + self.p.get(f"{name}.bias", 0)
        for row, site in enumerate(coords):
            taps = coords[:, 1:] - site[1:] + weight.shape[1] // 2
            near = (coords[:, 0] == site[0]) & ((taps >= 0) & (taps < weight.shape[1])).all(1)
            out[row] += np.einsum("oni,ni->o", weight[:, *taps[near].T], x[near])
        return out

    def blocks(self, side, s, coords, depth, x, first_reads=None):
        a, heads = self.a, self.a[f"{side}_num_head"][s]
        for i in range(a[f"{side}_depths"][s]):
            name, curve = f"{side}.{side}{s}.block{i}", a["order"][i % len(a["order"])]
            read = x if i or first_reads is None else first_reads
            x = x + self.norm(
                f"{name}.cpe.2",
                self.linear(f"{name}.cpe.1", self.conv(f"{name}.cpe.0", coords, read)),
            )
            groups = list(
                patches(
                    coords, a["enc_patch_size"][s], curve, depth, not a.get("enable_flash", True)
                )
            )
            for number in (1, 2):
                y = self.norm(f"{name}.norm{number}", x) if a.get("pre_norm", True) else x
                if number == 1:
                    qkv = (
                        self.linear(f"{name}.attn.qkv", y)
                        .reshape(len(x), 3, heads, -1)
                        .swapaxes(0, 1)
                    )
                    table = self.p.get(f"{name}.attn.rpe.rpe_table")
                    table = None if table is None else table.reshape(3, -1, heads)
                    y = attention(*qkv, groups, a.get("qk_scale"), table, [coords[:, 1:]] * 2)
                    y = self.linear(f"{name}.attn.proj", y.reshape(x.shape))
                else:
                    y = self.linear(f"{name}.mlp.fc2", gelu(self.linear(f"{name}.mlp.fc1", y)))
                x = x + y * self.p.get(f"{name}.ls{number}.gamma", 1)
                x = x if a.get("pre_norm", True) else self.norm(f"{name}.norm{number}", x)
        return x

    def __call__(self, coords, x):
        stem = "embedding.stem"
        x = (
            self.linear(f"{stem}.linear", x)
            if self.sonata
            else self.conv(f"{stem}.conv", coords, x)
        )
        x = gelu(self.norm(f"{stem}.norm", x))
        depth = int(coords[:, 1:].max() + (self.sonata or self.a.get("spare_cell", 0))).bit_length()
        levels = [(coords, depth, x := self.blocks("enc", 0, coords, depth, x), None)]
        for s, stride in enumerate(self.a["stride"], 1):
            stride = stride if self.sonata or np.log2(stride) <= depth else 1
            coords, parents = np.unique(coords // (1, *[stride] * 3), axis=0, return_inverse=True)
            depth = (
                int(coords[:, 1:].max() + 1).bit_length()
                if self.sonata
                else depth - int(np.log2(stride))
            )
            x = self.linear(f"enc.enc{s}.down.proj", x)
            x = np.stack([x[parents == row].max(0) for row in range(len(coords))])
            x = self.blocks("enc", s, coords, depth, gelu(self.norm(f"enc.enc{s}.down.norm", x)))
            levels.append((coords, depth, x, parents))
        if self.a.get("cls_mode"):
            codes = [(site[0], curve_code(site[1:], self.a["order"][0], depth)) for site in coords]
            return x if self.sonata else x[sorted(range(len(x)), key=codes.__getitem__)]
        for s in reversed(range(len(levels) - 1)):
            coords, depth, skip, _ = levels[s]
            own, coarse = (
                gelu(
                    self.norm(f"dec.dec{s}.up.{name}.1", self.linear(f"dec.dec{s}.up.{name}.0", y))
                )
                for name, y in (("proj_skip", skip), ("proj", x))
            )
            x = self.blocks(
                "dec",
                s,
                coords,
                depth,
                own + coarse[levels[s + 1][3]],
                None if self.sonata else own,
            )
        return x

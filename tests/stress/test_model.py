"""Chains of ops against a dict of coordinates."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from mlx_lattice import ops

from support import as_dict, assert_close, f64, oracle, randn, random_tensor, sites, values

SEEDS = st.integers(0, 999).map(np.random.default_rng)
JOINS = st.sampled_from(["outer", "inner", "left", "right"])


class Chain(RuleBasedStateMachine):
    def fresh(self, rng, stride):
        return random_tensor(rng, 25, 2, stride=stride, padding=int(rng.integers(3)), extent=2)

    @initialize(rng=SEEDS)
    def start(self, rng):
        self.x = self.fresh(rng, 4)
        self.model, self.earlier = as_dict(self.x), [(self.x, as_dict(self.x))]

    def become(self, x, rows, feats):
        self.x, self.model = (
            ops.tanh(x),
            dict(zip(rows, np.tanh(feats))),
        )  # bounded, however long the chain
        self.earlier.append((self.x, self.model))

    def feats(self):
        return np.array(list(self.model.values())).reshape(-1, 2)

    def partner(self, rng):
        """An earlier tensor of this stride, with its cached geometry, or a new one."""
        new = self.fresh(rng, self.x.stride)
        options = [
            (new, as_dict(new)),
            *(pair for pair in self.earlier if pair[0].stride == self.x.stride),
        ]
        return options[rng.integers(len(options))]

    @rule(
        rng=SEEDS, join=JOINS, op=st.sampled_from([("sub", np.subtract), ("maximum", np.maximum)])
    )
    def combine(self, rng, join, op):
        other, theirs = self.partner(rng)
        rows = oracle.join_rows(self.model, theirs, join)
        feats = [op[1](self.model.get(c, np.zeros(2)), theirs.get(c, np.zeros(2))) for c in rows]
        self.become(ops.sparse_binary(self.x, other, op[0], join=join), rows, feats)

    @rule(rng=SEEDS)
    def reindex(self, rng):
        other, theirs = self.partner(rng)
        self.become(
            ops.reindex_sparse(self.x, other, fill=1),
            theirs,
            [self.model.get(c, np.ones(2)) for c in theirs],
        )

    @rule(rng=SEEDS)
    def prune(self, rng):
        order = rng.permutation(len(self.model))[:40]
        self.become(
            ops.prune(self.x, order), [list(self.model)[i] for i in order], self.feats()[order]
        )

    @rule(rng=SEEDS, k=st.integers(1, 3), s=st.integers(1, 2), up=st.booleans())
    def convolve(self, rng, k, s, up):
        up = up and self.x.stride[0] % s == 0 and len(self.model) < 40
        weight = randn(rng, 2, k, k, k, 2) / 8
        taps = oracle.offsets([k] * 3, 0, 1, not up)
        inputs = list(self.model)
        rows = oracle.grow_rows(inputs, s, taps) if up else oracle.down_rows(inputs, s)
        feats = oracle.dense_conv(inputs, self.feats(), rows, f64(weight), s, taps, up)
        self.become(
            (ops.conv_transpose3d if up else ops.conv3d)(self.x, weight, stride=s), rows, feats
        )

    @rule()
    def pool(self):
        rows, groups = oracle.down_rows(self.model, 2), {}
        for c, row in self.model.items():
            groups.setdefault(oracle.down_rows([c], 2)[0], []).append(row)
        self.become(ops.avg_pool3d(self.x), rows, [np.mean(groups[c], axis=0) for c in rows])

    @invariant()
    def agrees(self):
        assert sites(self.x) == list(self.model)
        assert_close(values(self.x), self.feats())
        assert self.x.batch_counts == tuple(sum(c[0] == b for c in self.model) for b in range(3))
        assert not mx.isnan(ops.global_sum_pool(self.x)).any()


@pytest.mark.parametrize("examples", [15, pytest.param(300, marks=pytest.mark.stress)])
def test_chains_of_ops_match_the_dict_model(lazy_backend, examples):
    run_state_machine_as_test(
        Chain, settings=settings(max_examples=examples, stateful_step_count=12)
    )

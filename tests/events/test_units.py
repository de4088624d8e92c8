import mlx.core as mx
import numpy as np
import pint
import pytest

from mlx_lattice import events, nn
from mlx_lattice.events import CSR, BinaryArray

from support import assert_close, python

u = pint.UnitRegistry()
DENSE = np.array([[1.0, 0, 2], [0, 3, 0]], "f")


def q(values, unit):
    return u.Quantity(mx.array(values), unit)


@pytest.fixture
def w():
    return CSR.fromdense(q(DENSE, "nS"))


def test_products_and_views_carry_the_unit(w):
    assert_close((BinaryArray([1, 1]) @ w).m_as("nS"), [1, 3, 2])
    assert_close((w @ q([1.0, 2, 3], "mV")).m_as("pA"), [7, 6])
    assert_close((BinaryArray([0, 1]) @ q(DENSE, "mV")).m_as("mV"), DENSE[1])
    assert_close(nn.EventLinear(w)(q([1.0, 0], "V")).m_as("nA"), DENSE[0])
    assert_close(
        events.csr_matvec(
            w.data, w.indices, w.indptr, q([1.0, 1, 1], "V"), shape=(2, 3), float_as_event=False
        ).m_as("nA"),
        [3, 3],
    )
    for view in (w.T.T.todense(), w.tocsc().todense(), w[:].todense(), abs(-w).todense()):
        assert_close(view.m_as("nS"), DENSE)
    assert_close(w.sum(0).m_as("pS"), [1000, 3000, 2000])


def test_arithmetic_converts_and_combines(w):
    assert_close((w + 500 * u.pS).data.m_as("nS"), [1.5, 2.5, 3.5])
    assert_close((500 * u.pS - w).data.m_as("nS"), [-0.5, -1.5, -2.5])
    assert_close((2 * u.mV * w / 4).data.m_as("pA"), [0.5, 1, 1.5])
    assert_close((1 / w).data.m_as("gigaohm"), [1, 0.5, 1 / 3])
    assert_close((w / w * u.ms).data.m_as("ms"), [1, 1, 1])
    assert_close(w.with_data(q([1.0, 2, 3], "uS")).data.magnitude, [1000, 2000, 3000])
    learned = w.update_on_pre([1, 0], q([500.0, 0, 9000], "pS"), 0, 0.004 * u.uS)
    assert_close(learned.data.m_as("nS"), [1.5, 4, 3])


def test_random_matrices_take_units():
    matrix = events.JITCUniform(1 * u.nS, 2000 * u.pS, 1.0, 0, shape=(4, 4))
    dense = (matrix * u.mV).todense().m_as("pA")
    assert 1 < dense.min() < dense.max() < 2
    assert_close((matrix.T @ mx.ones(4)).m_as("nS"), dense.sum(0))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w: w + 1,
        lambda w: w - 1 * u.mV,
        lambda w: w + w * u.s,
        lambda w: w.with_data(q([1.0], "mV")),
        lambda w: w.update_on_pre([1, 0], [1, 1, 1]),
        lambda w: w.update_on_post(q([1.0, 1], "nS"), [1, 1, 1], w_max=3),
        lambda w: events.JITCNormal(1 * u.nS, 1 * u.mV, 0.1, 0, shape=(2, 2)),
        lambda w: events.spike(q([1.0], "mV"), width=1 * u.s),
    ],
)
def test_mismatched_units_raise(w, mistake):
    with pytest.raises(pint.DimensionalityError):
        mistake(w)


def test_gradients_pass_through_units(w):
    gradient = mx.grad(lambda data: (w.with_data(data) @ q([1.0, 2, 3], "mV")).m_as("nA").sum())
    assert_close(gradient(w.data.magnitude), [1e-3, 3e-3, 2e-3])


def test_pint_is_not_imported_for_plain_numbers():
    done = python("""
import sys
from mlx_lattice.events import CSR, BinaryArray
BinaryArray([1]) @ (CSR.fromdense([[1.0]]) * 2)
print("pint" in sys.modules)
""")
    assert done.stdout == "False\n"

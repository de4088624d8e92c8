import os
import sys

# An M5 would otherwise round the operands of float32 products to 10 bits. MLX reads this once.
os.environ["MLX_ENABLE_TF32"] = "0"

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

import mlx_lattice
from mlx_lattice.kernels import native
from mlx_lattice.kernels.values import graph_size, may_be_in_transform

import emulator

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# What `mlx-lattice tune` stored for this machine must not change what the tests run.
os.environ["MLX_LATTICE_TUNING"] = os.path.join(os.path.dirname(__file__), "no tuning.json")

EMULATOR = None
if not mx.metal.is_available():
    mx.fast.metal_kernel = EMULATOR = emulator.Emulator(emulator.default_toolchain())
    mx.gather_mm = emulator.gather_mm

_NATIVE = [f"native-{name}" for name in native.instruction_sets()] if native else []
_METAL = pytest.param("metal", marks=pytest.mark.metal)


_buffer_of = mx.array.__buffer__
UNEVALUATED_READS = []


def _watched_buffer(array, flags):
    """The error of an evaluation that NumPy starts is lost, so the product must start none."""
    caller = sys._getframe(1)
    while caller.f_globals["__name__"].startswith("numpy"):
        caller = caller.f_back
    is_ours = caller.f_globals["__name__"].startswith("mlx_lattice")
    is_ours = is_ours and caller.f_code.co_name != "to_numpy"  # which evaluates it first
    if is_ours and not may_be_in_transform() and graph_size([array]) > 1:
        UNEVALUATED_READS.append(f"{caller.f_code.co_filename}:{caller.f_lineno}")
    return _buffer_of(array, flags)


mx.array.__buffer__ = _watched_buffer


@pytest.fixture(autouse=True)
def _numpy_reads_only_evaluated_arrays():
    yield
    reads, UNEVALUATED_READS[:] = set(UNEVALUATED_READS), []
    assert not reads, f"NumPy read an unevaluated array at {reads}"


def _use(request):
    name, _, instruction_set = request.param.partition("-")
    parameters = getattr(request.node, "callspec", None)
    wants_bfloat = parameters and any(value is mx.bfloat16 for value in parameters.params.values())
    if name == "metal" and wants_bfloat and EMULATOR and not EMULATOR.toolchain.is_clang:
        pytest.skip("emulating bfloat16 needs clang 19")
    if instruction_set:
        native.set_instruction_set(native.instruction_sets().index(instruction_set))
    with mlx_lattice.use_backend(name):
        yield name
    if instruction_set:
        native.set_instruction_set(0)


@pytest.fixture(params=[*_NATIVE, "portable", _METAL])
def backend(request):
    """Every back end, and every instruction set that this CPU has."""
    yield from _use(request)


@pytest.fixture(
    params=[*(["native"] if native else []), "portable", *([] if EMULATOR else [_METAL])]
)
def lazy_backend(request):
    """The back ends that can be traced; the emulator evaluates at once."""
    yield from _use(request)


@pytest.fixture(params=[mx.float32, mx.float16, mx.bfloat16], ids=["f32", "f16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


def pytest_addoption(parser):
    parser.addoption("--cpu", action="store_true", help="make the CPU the default device")


def pytest_configure(config):
    if config.getoption("--cpu"):
        mx.set_default_device(mx.cpu)
        os.environ["MLX_LATTICE_BACKEND"] = "native"  # for the processes that tests start
    if native is None:
        config.addinivalue_line("filterwarnings", "ignore:mlx_lattice's CPU kernels are not in use")


def pytest_runtest_setup(item):
    if native is None and item.get_closest_marker("native"):
        pytest.skip("the native kernels were built for another MLX")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("MLX_LATTICE_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nMLX_LATTICE_NO_SKIPS is set, and tests were skipped")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

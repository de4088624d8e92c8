import json
import pickle
import struct
import sys

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import interop, nn

from support import SHARED, f64, needs_shared
from support.torch_files import Global, Made, Stored, saved, tensor

WEIGHTS = {"a.weight": tensor([[1.0, 2.0]])}
OTHERS = {"a.weight": tensor([[3.0, 4.0]])}
FOUR = np.arange(4, dtype="f4")


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "file.pt").write_bytes(data)
        arrays = interop.read_checkpoint(tmp_path / "file.pt", **options)
        return {name: array.tolist() for name, array in arrays.items()}

    return read


@needs_shared
def test_real_files_read_as_pytorch_reads_them():
    folder = SHARED / "peers/checkpoints"
    for name, want in json.loads((folder / "expected.json").read_text())["files"].items():
        got = interop.read_checkpoint(folder / name)
        assert list(got) == list(want)
        for key, (shape, dtype, total) in want.items():
            assert (list(got[key].shape), got[key].dtype) == (shape, getattr(mx, dtype))
            assert f64(got[key]).ravel() @ np.arange(1, got[key].size + 1) == pytest.approx(
                total, 1e-9
            )


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "root",
    [
        WEIGHTS,
        {
            "epoch": 3,
            "optimizer": {"state": {0: OTHERS}, "param_groups": []},
            "state_dict": WEIGHTS,
        },
        (12, WEIGHTS),
        {"best": tensor([0.5]), "generator": WEIGHTS},
        {"state": {"model": WEIGHTS}, "args": Made("argparse.Namespace", (), {"lr": 1})},
        [WEIGHTS, 7],
        {
            "model": Made(
                "my.Net",
                (),
                {
                    "_modules": {
                        "a": Made(
                            "my.Layer",
                            (),
                            {
                                "_modules": {},
                                "_parameters": {
                                    "weight": Made(
                                        "torch._utils._rebuild_parameter",
                                        (WEIGHTS["a.weight"], True),
                                    ),
                                    "bias": None,
                                },
                            },
                        )
                    }
                },
            )
        },
    ],
)
def test_the_state_dict_is_found(read, root, legacy):
    assert read(saved(root, legacy)) == {"a.weight": [[1, 2]]}


def test_a_choice_between_state_dicts_is_the_users(read):
    data = saved({"teacher": WEIGHTS, "student": {"net": OTHERS}, "other": {"net": WEIGHTS}})
    with pytest.raises(ValueError, match=r"several state dicts.*'student.net', 'other.net'"):
        read(data)
    assert read(data, key="student.net") == {"a.weight": [[3, 4]]}


@pytest.mark.parametrize("seed", range(20))
def test_no_name_or_depth_lets_one_state_dict_win_over_another(read, seed):
    rng, root, paths = np.random.default_rng(seed), {"epoch": 3}, []
    names = ["state_dict", "model", "ema", "teacher", "net", "module", "weights"]
    for outer, weights in zip(rng.choice(names, 2, replace=False).tolist(), (WEIGHTS, OTHERS)):
        inner = rng.choice(names, rng.integers(0, 3)).tolist()
        for name in reversed(inner):
            weights = {name: weights, "step": 1}
        root[outer] = weights
        paths.append(".".join([outer, *inner]))
    with pytest.raises(ValueError, match="several state dicts") as caught:
        read(saved(root))
    assert all(path in str(caught.value) for path in paths)
    assert [read(saved(root), key=path)["a.weight"] for path in paths] == [[[1, 2]], [[3, 4]]]


def test_views_types_and_byte_orders(read):
    fp8 = (
        Stored(np.array([0x38, 0xC0], "u1"), "storage.UntypedStorage"),
        0,
        (2,),
        (1,),
        False,
        {},
        Global("torch.float8_e4m3fn"),
    )
    state = {
        "expanded": tensor(FOUR, (2, 2), (0, 2), 1),
        "empty": tensor(FOUR[:0], (0, 3), (3, 1)),
        "double": tensor(np.array(0.5), kind="DoubleStorage"),
        "fp8": Made("torch._utils._rebuild_tensor_v3", fp8),
    }
    assert read(saved(state)) == {
        "expanded": [[1, 3]] * 2,
        "empty": [],
        "double": 0.5,
        "fp8": [1, -2],
    }
    assert read(saved({"a": tensor(FOUR.astype(">f4"))}, byteorder="big")) == {"a": [0, 1, 2, 3]}


@pytest.mark.parametrize("legacy", [False, True])
def test_nothing_that_a_file_names_is_imported_or_run(read, tmp_path, legacy):
    marker = tmp_path / "made"
    named = [Made("os.mkdir", (str(marker),)), Made("this.s"), Made("builtins.eval", ("1 / 0",))]
    assert read(saved({"model": WEIGHTS, "extras": named}, legacy)) == {"a.weight": [[1, 2]]}
    assert not marker.exists()
    assert "this" not in sys.modules


HEAD = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved({"a": tensor(FOUR, (5,), (1,))}), "'a'.*beyond its storage"),
        (saved({"a": tensor(FOUR, (2,), (-1,), 3)}), "not counts"),
        (saved({"a": tensor(FOUR, (2**15, 2**15), (0, 0))}), "far larger than the file"),
        (saved({"a": tensor(FOUR, (2**40, 0), (1, 1))}), "too large"),
        (saved({"a": tensor(FOUR, kind="ComplexFloatStorage")}), "type ComplexFloatStorage"),
        (saved({"a": tensor(np.array([1e300]), kind="DoubleStorage")}), "range of float32"),
        (saved({"a": Made("torch._utils._rebuild_qtensor")}), "not a dense tensor"),
        (saved({"epoch": 1}), "no state dict"),
        (saved(WEIGHTS)[:-30], "truncated"),
        (saved(WEIGHTS, legacy=True)[:-3], "truncated"),
        (b"", "neither by torch.save"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (HEAD + b"Nr\xff\xff\xff\x7f.].", "no state dict"),  # a memo of 2^31 entries
        (HEAD + b"})" + b"\x85" * 300000 + b"Ns.].", "no state dict"),  # a key too deep to hash
        (HEAD + b"}q\x00X\x01\x00\x00\x00ah\x00s.].", "no state dict"),  # a dict inside itself
        (HEAD + b"\x8e" + b"\xff" * 7 + b"\x0f", "bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_safetensors_types_are_decoded_or_refused(read):
    def file(dtype, count, data):
        header = json.dumps(
            {"a": {"dtype": dtype, "shape": [count], "data_offsets": [0, len(data)]}}
        )
        return struct.pack("<Q", len(header)) + header.encode() + data

    assert read(file("F8_E4M3", 2, b"\x38\x7e")) == {"a": [1, 448]}
    assert read(file("F8_E5M2", 1, b"\xbc")) == {"a": [-1]}
    assert read(file("F64", 1, struct.pack("<d", 0.25))) == {"a": [0.25]}
    with pytest.raises(ValueError, match=r"F8_E8M0|damaged"):
        read(file("F8_E8M0", 1, b"\x7f"))


def test_load_state_dict_takes_a_checkpoints_path(tmp_path):
    (path := tmp_path / "last.ckpt").write_bytes(
        saved({"state_dict": {"module.head.weight": tensor([[1.0, 2.0]])}})
    )
    model = mlx.nn.Sequential(nn.Linear(2, 1, bias=False))
    interop.load_state_dict(model, path, "torch", rename={"head": "0"})
    assert model.layers[0].weight.tolist() == [[1, 2]]

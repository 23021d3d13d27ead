"""Arrays that mean more than their numbers, or hold less than they claim, never give another number."""

import numpy as np
import pytest

import anygemm as ag

X = np.array([[5, 6], [3, 4]])


class Modular(np.ndarray):
    """Integers modulo 7."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return (getattr(ufunc, method)(*map(np.asarray, inputs), **options) % 7).view(Modular)


class Wrapper:
    """The same, in a class that is no ndarray."""

    def __array__(self, dtype=None, copy=None):
        return X

    __array_ufunc__ = Modular.__array_ufunc__


@pytest.mark.parametrize("x", [X.view(Modular), Wrapper()], ids=["subclass", "wrapper"])
def test_a_type_with_its_own_product_gets_the_call_or_is_named(x):
    assert ag.matmul(x, x).tolist() == ag.matmul(X, x, dtype=np.int64).tolist() == [[1, 5], [6, 6]]
    for call in (
        lambda: ag.gemm(x, x, alpha=2),
        lambda: ag.gemm(X, X, bias=x),
        lambda: ag.matmul(x, x, memory=1 << 20),
        lambda: ag.grouped_matmul(x, X[None], [2]),
        lambda: ag.plan(x, x),
        lambda: ag.plan(X, X)(x, x),
        lambda: ag.pack(x),
        lambda: ag.to_device(x, "cpu"),
    ):
        with pytest.raises(TypeError, match=f"{type(x).__name__}, which defines its own product.*np.asarray"):
            call()


def test_a_type_that_opts_out_of_numpys_product_is_refused():
    x = type("Aloof", (Wrapper,), {"__array_ufunc__": None})()
    for call in (ag.matmul, ag.plan):
        with pytest.raises(TypeError, match="Aloof"):
            call(x, X)


def test_such_a_type_is_named_beside_and_inside_dask_arrays():
    da = pytest.importorskip("dask.array")
    for a, b in ((da.from_array(X), X.view(Modular)), (da.from_array(X.view(Modular), asarray=False), X)):
        with pytest.raises(TypeError, match="defines its own product"):
            ag.matmul(a, b)


def test_frames_whose_labels_line_up_are_multiplied():
    pd = pytest.importorskip("pandas")
    frame, series = pd.DataFrame([[1, 2]], columns=["p", "q"]), pd.Series({"p": 1, "q": 100})
    for b in (series, series.to_numpy(), ag.pack(series)):
        np.testing.assert_array_equal(ag.matmul(frame, b), np.array([201]), strict=True)
    assert ag.gemm(frame.T, frame, bias=series, alpha=2).tolist() == [[3, 104], [5, 108]]


def test_labels_that_do_not_line_up_are_named():
    pd = pytest.importorskip("pandas")
    frame, swapped = pd.DataFrame([[1, 2]], columns=["p", "q"]), pd.Series({"q": 100, "p": 1})
    for other, call in [
        ("b", lambda: ag.matmul(frame, swapped)),
        ("b", lambda: ag.matmul(swapped, frame.T, device="cpu")),
        ("b", lambda: ag.matmul(frame, ag.pack(swapped))),
        ("b", lambda: ag.plan(frame, swapped.to_numpy())(frame, swapped)),
        ("bias", lambda: ag.gemm(frame.T, frame, bias=swapped)),
        ("c", lambda: ag.gemm(frame.T, np.ones(1), swapped)),
    ]:
        with pytest.raises(TypeError, match=f"labels of [ab] and {other} do not line up"):
            call()


def test_named_axes_must_meet_their_namesakes():
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(X, dims=("i", "j"))
    assert (ag.matmul(x, x.T) == X @ X.T).all()
    with pytest.raises(TypeError, match="do not line up"):
        ag.matmul(x, x.rename(i="k"))


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array"])
def test_a_sparse_matrix_is_named(kind):
    matrix = getattr(pytest.importorskip("scipy.sparse"), kind)(X)
    for call in (lambda: ag.matmul(matrix, X), lambda: ag.gemm(X, X, matrix), lambda: ag.pack(matrix)):
        with pytest.raises(TypeError, match=f"SciPy sparse matrix .{kind}.*toarray"):
            call()


def test_what_is_no_array_is_not_called_a_scalar():
    with pytest.raises(ValueError, match="b is a dict, which is not an array"):
        ag.matmul(X, {"p": 1})


def test_a_tensor_class_with_its_own_product_gets_the_call_or_is_named():
    torch = pytest.importorskip("torch")
    from anygemm.torch import Linear

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function in (torch.matmul, torch.nn.functional.linear) else result

    class Plain(torch.Tensor):
        pass

    ones, layer = torch.ones(2, 2), Linear(2, 2)
    assert ag.gemm(ones.as_subclass(Plain), ones, alpha=3).tolist() == [[6, 6]] * 2
    assert ag.matmul(ones, ones.as_subclass(Doubling)).tolist() == [[4, 4]] * 2
    torch.testing.assert_close(layer(ones.as_subclass(Doubling)).tolist(), (2 * layer(ones)).tolist())
    with pytest.raises(TypeError, match="a is a Doubling, which defines its own product"):
        ag.gemm(ones.as_subclass(Doubling), ones, alpha=3)
    with pytest.raises(TypeError, match="b is a Modular"):
        ag.matmul(layer.weight, X.view(Modular))


def test_a_distributed_tensor(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'meeting'}", rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.ones(4, 4), DeviceMesh("cpu", [0]), [Shard(0)])
        assert (ag.matmul(x, x).full_tensor() == 4).all()
        for call in (lambda: ag.gemm(x, x, alpha=2), lambda: ag.pack(x), lambda: ag.gemm(x.requires_grad_(), x, x)):
            with pytest.raises(TypeError, match="is a DTensor"):
                call()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("kept", [0, 252])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[-1:].expand(8, 8)])
def test_a_tensor_whose_storage_was_shrunk(device, kept, view):
    torch = pytest.importorskip("torch")
    from anygemm.torch import Linear

    good, shrunk = torch.ones(8, 8, device=device), view(torch.ones(8, 8, device=device))
    layer = Linear(8, 8, device=device).requires_grad_(False)
    layer.weight.data = shrunk
    calls = [
        lambda: ag.matmul(shrunk, good),
        lambda: ag.gemm(good, good, shrunk),
        lambda: ag.pack(shrunk),
        lambda: ag.to_device(shrunk, "cpu"),
        lambda: layer(good),
    ]
    for call in calls:  # a warm call must look as well
        call()
    shrunk.untyped_storage().resize_(kept)
    for call in calls:
        with pytest.raises(ValueError, match=r"shape \(8, 8\) has no storage"):
            call()


def test_tensors_that_never_had_storage():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2)
    for message, call in [
        ("no storage", lambda: ag.matmul(torch._efficientzerotensor(2, 2), x)),
        ("on meta", lambda: ag.matmul(x.to("meta"), x.to("meta"))),
        ("torch.func transform", lambda: torch.func.vmap(ag.matmul)(x, x)),
        ("defines its own product", lambda: ag.gemm(torch._subclasses.FakeTensorMode().from_tensor(x), x, alpha=2)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_every_public_function_checks_labels():
    pd = pytest.importorskip("pandas")
    rows = pd.DataFrame({"u": [1.0, 2.0], "v": [10.0, 20.0]})
    calls = [
        lambda x: ag.nearest(x, rows)[0],
        lambda x: ag.nearest(x.iloc[0], ag.pack(rows))[0],
        lambda x: ag.distances(x, rows),
        lambda x: ag.distances(x, ag.pack(rows), metric="inner"),
        lambda x: ag.einsum("ik,jk", x, rows),
        lambda x: ag.einsum("ij,ik,lk", np.eye(2), x, rows),
        lambda x: ag.einsum(x, [0, 1], rows, [0, 1], [0, 1]),
        lambda x: ag.tensordot(x, rows, ([1], [1])),
        lambda x: ag.dot(x, rows.T),
        lambda x: ag.gemm(x, rows.T, reduce="sum"),
        lambda x: ag.matmul(x, ag.quantize(rows, "int8").T),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(rows), call(rows.copy()))
        with pytest.raises(TypeError, match="do not line up"):
            call(rows[["v", "u"]])
    with pytest.raises(TypeError, match="do not line up"):
        ag.einsum("ik,jk", rows[["u"]], rows[["v"]])
    assert ag.einsum("ik,jl->kl", rows[["v", "u"]], rows).tolist() == [[90, 900], [9, 90]]


def test_labels_are_checked_beside_arrays_that_have_no_values_yet():
    pd, jax = pytest.importorskip("pandas"), pytest.importorskip("jax")
    frame, swapped = pd.DataFrame([[1.0, 2.0]], columns=["p", "q"]), pd.Series({"q": 100.0, "p": 1.0})
    for call in (lambda x: ag.gemm(x, frame, bias=swapped), lambda x: ag.einsum("ij,jk,k", x, frame, swapped)):
        with pytest.raises(TypeError, match="do not line up"):
            jax.jit(call)(np.ones((1, 1)))


def test_the_columns_of_a_polars_frame_are_labels():
    pl = pytest.importorskip("polars")
    rows = pl.DataFrame({"u": [1.0, 2.0], "v": [10.0, 20.0]})
    assert ag.nearest(rows, rows)[1].tolist() == [[0], [1]]
    with pytest.raises(TypeError, match="do not line up"):
        ag.nearest(rows[["v", "u"]], rows)


MASKED = np.ma.array(np.arange(6.0).reshape(3, 2), mask=[[0, 1], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ag.nearest(x, np.ones((3, 2)))[0],
        lambda x: ag.nearest(np.ones(2), x)[0],
        lambda x: ag.distances(x),
        lambda x: ag.matmul(x, np.ones(2)),
        lambda x: ag.matmul(x, np.ones((2, 4))),
        lambda x: ag.matmul(np.ones((3, 3)), np.ones((3, 2)), out=x.copy()),
        lambda x: ag.gemm(x, np.ones((2, 2)), alpha=2),
        lambda x: ag.gemm(np.ones((3, 3)), np.ones((3, 2)), bias=x),
        lambda x: ag.gemm(x, np.ones((2, 2)), reduce="max"),
        lambda x: ag.grouped_matmul(x, np.ones((1, 2, 2)), [3]),
        lambda x: np.eye(3) @ ag.pack(x),
        lambda x: ag.quantize(x, "int8").dequantize(),
        lambda x: ag.to_device(x, "cpu").numpy(),
    ],
)
def test_a_mask_is_refused_unless_it_hides_nothing(call):
    with pytest.raises(TypeError, match="has masked elements"):
        call(MASKED)
    result = call(np.ma.array(MASKED.data, mask=False))
    np.testing.assert_array_equal(result, call(MASKED.data))
    assert np.ma.getmaskarray(result).shape == result.shape


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("dot", (MASKED, np.ones(shape))) for shape in [(2,), (2, 2), (2, 4), (2, 2, 2), ()]),
        ("dot", (np.ones(3), MASKED)),
        ("dot", (MASKED[0], np.ones(2))),
        ("matmul", (MASKED[:2], np.ones((2, 2)))),
        ("einsum", ("ij,j", MASKED, np.ones(2))),
        ("tensordot", (MASKED, np.ones(2), 1)),
    ],
)
def test_a_function_with_numpys_name_treats_a_mask_as_numpy_does(name, arguments):
    result, expected = (getattr(library, name)(*arguments) for library in (ag, np))
    assert type(result) is type(expected)
    for part in (np.ma.getdata, np.ma.getmaskarray):
        np.testing.assert_array_equal(part(result), part(expected), strict=True)


class Producer:
    """Offers its memory by DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_read_only_dlpack_producer():
    x = X.copy()
    x.flags.writeable = False
    assert (ag.matmul(Producer(x), Producer(x)) == X @ X).all() and ag.einsum("ii", Producer(x)) == 9
    with pytest.raises(ValueError, match="out is read-only"):
        ag.matmul(X, X, out=Producer(x))
    assert (x == X).all()


def test_a_dlpack_producer_that_predates_versions():
    producer = Producer(out := X.copy())
    producer.__dlpack__ = lambda stream=None: out.__dlpack__()
    assert ag.matmul(X, X, out=producer) is producer and (out == X @ X).all()

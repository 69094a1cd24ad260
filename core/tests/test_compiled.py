"""Compiled code's own choice, on made-up evidence."""

import io

import pytest
import torch
from toy import inputs, new_op, record, scale, store, store_times

import popcorn
from popcorn.evidence.record import Timing

pytestmark = [pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"), pytest.mark.torch_from("2.11")]
x, weight = inputs()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, dynamic=True):
    """Its `graphs` says of each graph whether it calls a backend."""
    graphs = []

    def backend(graph, example_inputs):
        # This may raise to start the trace again, which is not another graph.
        program = torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)
        graphs.append("popcorn.forward" in graph.code)
        return program

    result = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    result.graphs = graphs
    return result


def op_with_compiler():
    """`compiler` stands in for the inductor backend, which the core's tests cannot see."""
    op = new_op("a", "compiler")
    op.definition.implementations = {name: op.definition.named(name) for name in ("torch", "a", "compiler")}
    op.definition.named("compiler").compiles_reference = True
    return op


def run_lengths(function, *lengths):
    for rows in lengths:
        torch.testing.assert_close(function(torch.ones(rows, 64)), scale(torch.ones(rows, 64), weight))


@pytest.mark.parametrize(
    ("times", "calls_backend"),
    [
        ({}, False),
        ({"torch": 1000, "a": 100}, True),
        ({"torch": 1000, "compiler": 105, "a": 100}, False),
        ({"torch": 1000, "compiler": 500, "a": 100}, True),
    ],
)
def test_one_graph_inlines_or_calls_by_what_inductor_would_take(times, calls_backend):
    op = op_with_compiler()
    store_times(op, rows=256, **times)
    function = compiled(lambda x: op(x, weight))
    run_lengths(function, 5, 6, 700, 9000)
    assert function.graphs == [calls_backend] and op.calls == ["a"] * 4 * calls_backend
    assert op.explain_compiled(torch.ones(9000, 64), weight).backend == ("a" if calls_backend else "torch")


def test_a_graph_is_split_by_length_only_where_the_choice_changes():
    op = new_op("a")
    store_times(op, rows=64, torch=10, a=20)
    store_times(op, rows=1024, torch=100, a=200)
    store_times(op, rows=8192, torch=1000, a=100)
    function = compiled(lambda x: op(x, weight))
    run_lengths(function, 5, 300, 2048, 2049, 9000, 7)
    assert function.graphs == [False, True] and op.calls == ["a", "a"]


def test_a_rerun_forward_counts_against_a_backend():
    op, leaf = new_op("a"), x.clone().requires_grad_()
    store(op, record(op, "torch", us=1000, grad=True), record(op, "a", us=700, grad=True))
    store_times(op, torch=400, a=300)
    assert (op.explain(leaf, weight).backend, op.explain_compiled(leaf, weight).backend) == ("a", "torch")


def test_a_failure_or_limit_at_some_lengths_keeps_a_backend_out_of_their_graph():
    op = new_op("a")
    store_times(op, torch=1000, a=1)
    store(op, record(op, "a", rows=100_000, status="fail"))
    run_lengths(compiled(lambda x: op(x, weight)), 8, 90_000)
    assert op.calls == []

    op.register("even", limits=[popcorn.Limit("needs even rows", lambda case: case.dims["..."] % 2 == 0)])(
        lambda x, weight, bias, gain: scale(x, weight) if len(x) % 2 == 0 else x
    )
    store_times(op, even=1)
    function = compiled(lambda x: op(x, weight) + 0)
    run_lengths(function, 8, 10, 9, 11)
    assert function.graphs == [True, False]


def test_inlining_is_the_last_resort_where_inductor_failed():
    op = op_with_compiler()
    store_times(op, torch=1, a=1000)
    store(op, record(op, "compiler", status="fail"))
    assert op.explain_compiled(x, weight).backend == "a"


def test_forcing_works_outside_and_inside_compiled_code():
    op = new_op("a", "b")

    def function(x):
        with op["b"]:
            x = op(x, weight)
        return op["a"](op(x, weight), weight, gain=3.0)

    function = compiled(function)
    function(x)
    with op["a"]:
        function(x)
    assert op.calls == ["b", "a", "b", "a", "a"]


def test_a_changed_number_reaches_the_backend():
    op = new_op("a")
    function = compiled(lambda x, gain: op(x, weight, gain=gain, backend="a"))
    for gain in (2.0, 3.0, 5.0):
        torch.testing.assert_close(function(x, gain), scale(x, weight, gain=gain))


def test_compiled_code_follows_the_objective_and_frozen_choices(tmp_path):
    op = new_op("fast", "small")
    figures = {"torch": (10_000, 900), "fast": (10, 800), "small": (500, 100)}
    store(op, *(record(op, name, us=Timing(us, 0, None, None, peak, 0)) for name, (us, peak) in figures.items()))
    function = compiled(lambda x: op(x, weight))
    function(x)
    with popcorn.objective("memory"):
        function(x)
    popcorn.freeze(tmp_path / "choices")
    popcorn.set_objective("memory")
    function(x)
    popcorn.set_objective("time")
    popcorn.load_frozen(tmp_path / "choices")
    store_times(op, torch=1)
    function(x)
    assert op.calls == ["fast", "small", "small", "fast"]


def test_a_replayed_backward_gives_the_gradients():
    op, leaves = new_op("a"), inputs(requires_grad=True)
    result = torch.compile(lambda x, w: op(x.T.contiguous().T, w, backend="a").sin(), fullgraph=True)(*leaves)
    expected = torch.autograd.grad(scale(*leaves).sin().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), leaves), expected)
    assert op.calls == ["a", "a"]


def test_a_wrong_call_is_named_in_compiled_code():
    op = new_op()
    with pytest.raises(popcorn.ArgumentError, match="argument 'weight'"):
        torch.compile(lambda x: op(x, weight[:1]), backend="eager")(x)
    with pytest.raises(popcorn.DispatchError, match="no backend 'nobody'"):
        torch.compile(lambda x: op(x, weight, backend="nobody"), backend="eager")(x)


def test_transforms_and_sizes_that_depend_on_data_inline_the_reference():
    op = new_op("a")
    store_times(op, torch=1000, a=1)
    torch.testing.assert_close(compiled(torch.vmap(lambda x: op(x, weight)))(x), scale(x, weight))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(lambda x: op(x[x[:, 0] > 0], weight))(x), scale(x[x[:, 0] > 0], weight))
    assert op.calls == []


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("backend", [None, "a"])
def test_export_needs_popcorn_only_if_a_backend_is_forced(backend, strict):
    op = new_op("a")
    store_times(op, torch=1000, a=1)

    class Model(torch.nn.Module):
        def forward(self, x):
            return op(x, weight, backend=backend)

    program = torch.export.export(Model(), (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict)
    assert ("popcorn.forward" in program.graph_module.code) == bool(backend)
    leaf = torch.ones(5, 64, requires_grad=True)
    torch.export.save(program, saved := io.BytesIO())
    assert len(program.graph.nodes) <= (5 if backend else 9)
    torch.export.load(io.BytesIO(saved.getvalue())).module()(leaf).sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * weight.expand(5, 64))

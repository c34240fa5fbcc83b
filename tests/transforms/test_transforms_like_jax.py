"""Programs that run word for word in both libraries."""

import types

import gradloom as gl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.op_cases import assert_close

TRANSFORMS = ("vmap", "jvp", "jacobian", "hessian", "custom_gradient")
OPS = ("tanh", "sin", "exp", "sum", "mean", "stack", "where", "maximum", "clip", "sqrt", "argmax", "take")
JAX = types.SimpleNamespace(
    **{name: getattr(jax, name) for name in (*TRANSFORMS, "grad")},
    **{name: getattr(jnp, name) for name in OPS},
    scan=jax.lax.scan,
    stop_gradient=jax.lax.stop_gradient,
    softmax=jax.nn.softmax,
)


def grad(function):
    def gradient(x, *more):
        return gl.grad(function(own := x + 0, *more), own)[0]

    return gradient


OURS = types.SimpleNamespace(
    **{name: getattr(gl, name) for name in (*TRANSFORMS, *OPS, "scan", "stop_gradient", "softmax")}, grad=grad
)
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def axes_and_nesting(m, w, v, xs):
    def f(pair, named, scale, extra):
        return {"sum": pair[0] * scale + named["a"] * named["b"], "same": w * 2, "rows": [pair[1] + extra, None]}

    out_axes = {"sum": -1, "same": None, "rows": 1}
    mapped = m.vmap(f, ((0, 1), {"b": None, "a": 0}, None), out_axes)((xs, xs.T), {"a": xs, "b": v}, 3.0, extra=xs)
    outer = m.vmap(m.vmap(lambda a, b: a * b, (None, 0)), (0, None))(v, xs[0])
    return mapped, outer, m.vmap(lambda: v, axis_size=2)(), m.vmap(lambda x: m.softmax(w @ x))(xs[:0])


@program
def derivatives_of_trees(m, w, v, xs):
    def f(p, x):
        hidden = m.tanh(p["w"] @ x + p["b"])
        return (hidden, {"total": m.sum(hidden * v)}), m.argmax(hidden).astype("int32")

    p = {"w": w, "b": v}
    return (
        m.jacobian(f, (0, 1), has_aux=True)(p, xs[0]),
        m.hessian(lambda *both: f(*both)[0][1], argnums=-1)(p, xs[0]),
        m.jvp(f, (p, xs[0]), ({"b": xs[1], "w": w.T}, v), has_aux=True),
    )


@program
def an_argument_is_not_the_tensor_closed_over(m, w, v, xs):
    inner = m.jvp(lambda x: x * m.jvp(lambda y: x * y * v, (x,), (v,))[1], (v,), (xs[0],))
    return inner, m.jacobian(lambda a, b: a * b * v, (0, 1))(v, v), m.jacobian(lambda x: m.argmax(x) * 1.0 + v)(v)


@program
def scan_forms(m, w, v, xs):
    def step(carry, x):
        h = m.tanh(w @ carry["h"] + x[0] * x[1])
        return {"count": carry["count"] + 1, "h": h}, (h * carry["count"], {"x": x[0], "v": v})

    init = {"h": v, "count": m.argmax(v).astype("int32")}
    return (
        [m.scan(step, init, (xs, xs[:, 0]), reverse=reverse) for reverse in (False, True)],
        m.scan(step, init, (xs[:0], xs[:0, 0])),
        m.scan(lambda total, x: (total + x[0], total), 0, xs),
        m.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (v, v), length=6),
        m.scan(lambda _, x: (None, w @ x), None, xs),
    )


def recurrence(m, w, v, xs, reverse=False):
    """Its second carry reaches the result only through the first."""

    def step(carry, x):
        h, late, idle = carry
        return (m.tanh(w @ h + x + late), m.sin(h) * m.stop_gradient(x), idle), m.softmax(h * v) ** 2

    (last, _, _), ys = m.scan(step, (v, v * 0, v), xs, reverse=reverse)
    return m.sum(ys * xs) + last[0]


@program
def scan_gradients(m, w, v, xs):
    return [m.jacobian(lambda *a, r=r: recurrence(m, *a, reverse=r), (0, 1, 2))(w, v, xs) for r in (False, True)]


@program
def scan_second_derivatives(m, w, v, xs):
    return m.hessian(lambda *a: recurrence(m, *a, xs), (0, 1))(w, v)


@program
def jvp_of_the_gradient_of_scan(m, w, v, xs):
    return m.jvp(m.grad(lambda w: recurrence(m, w, v, xs)), (w,), (w.T,))


@program
def vmap_and_scan(m, w, v, xs):
    def f(w, v, xs):
        return recurrence(m, w, v, xs)

    return (
        m.vmap(m.grad(f), (None, None, 0))(w, v, m.stack([xs, -xs])),
        m.grad(lambda w: m.sum(m.vmap(f, (None, 0, None))(w, xs, xs) ** 2))(w),
        m.vmap(lambda w: m.scan(lambda c, x: ((c[0] + 1, w @ c[1]), x * c[0]), (1.0, v), xs))(m.stack([w, w.T])),
    )


@program
def transforms_inside_scan(m, w, v, xs):
    def descend(w, x):
        each = m.vmap(m.grad(lambda w, row: m.sum(m.tanh(w @ row + x) ** 2)), (None, 0))(w, xs)
        return w - 0.1 * m.mean(each, axis=0), m.jacobian(m.sin)(w @ x)

    def f(w):
        last, ys = m.scan(descend, w, xs)
        return m.sum(last * last) + m.sum(ys)

    return f(w), m.grad(f)(w)


@program
def scan_inside_scan(m, w, v, xs):
    def f(w, xs):
        def outer(h, x):
            last, ys = m.scan(lambda c, row: (m.tanh(c * row + w @ x), c @ h), h, xs, reverse=True)
            return last, m.sum(ys)

        return m.sum(m.scan(outer, v, xs)[1] ** 2)

    return m.jacobian(f, (0, 1))(w, xs), m.vmap(m.grad(f), (0, None))(m.stack([w, -w]), xs)


@program
def custom_gradients(m, w, v, xs):
    @m.custom_gradient
    def clipped_together(a, b):
        def rule(g):
            norm = m.maximum(m.sqrt(m.sum(g["a"] ** 2) + m.sum(g["b"] ** 2)), 0.5)
            return g["a"] / norm, g["b"] / norm

        return {"a": a, "b": b}, rule

    @m.custom_gradient
    def scaled(x, by):
        steepness = m.exp(x)
        return m.sin(x) * by, lambda g: (g * steepness * by, m.sum(g, axis=0) * 7)

    def f(v, x):
        both = clipped_together(scaled(x * v, v[0]), w * v * x)
        return m.sum(both["a"] ** 3) + m.sum(m.sin(both["b"]))

    return (
        m.vmap(m.grad(f), (None, 0))(v, xs),
        m.grad(lambda v: m.sum(m.vmap(f, (None, 0))(v, xs)))(v),
        m.grad(lambda v: m.scan(lambda c, x: (c * f(v, x) * 0.1, None), v[1], xs)[0])(v),
        m.jacobian(m.jacobian(lambda x: m.sum(scaled(x, v[0]) * v)))(xs[0]),
    )


def inputs():
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.7, shape).astype(np.float32) for shape in [(3, 3), (3,), (4, 3)]]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(program):
    unoptimized = {"xla_backend_optimization_level": 0}
    wanted, form = jax.tree.flatten(jax.jit(lambda *a: program(JAX, *a), compiler_options=unoptimized)(*inputs()))
    for backend in ("reference", "cpu"):
        ctx = gl.Context(backend, threads=2)
        got, our_form = jax.tree.flatten(program(OURS, *map(ctx.param, inputs())))
        assert our_form == form
        arrays = ctx.graph(*got, ctx.zeros(())).run()[:-1]
        for place, (ours, theirs) in enumerate(zip(arrays, wanted, strict=True)):
            assert_close(ours, np.asarray(theirs), label=f"result {place} on {backend}")

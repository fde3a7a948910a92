"""convengine.jax, beside JAX's own convolution."""

import pytest

from tests.support import run_python

# JAX's threads would make every later fork of this process unsafe, so each test has a process of its own.
PRELUDE = """
        import functools, itertools, sys, jax, jax.numpy as jnp, ml_dtypes, numpy as np, pytest
        import convengine as ce, convengine.jax as cej
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_default_device", jax.devices("cpu" if sys.argv[1] == "cpu" else "gpu")[0])
        random = np.random.default_rng(0).standard_normal
        def close(found, expected, bound=1e-9):
            for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
                assert (a.shape, a.dtype) == (b.shape, b.dtype)
                assert np.abs(np.float64(a) - np.float64(b)).max() <= bound * np.abs(np.float64(b)).max()
"""


def check(code, device):
    env = {"CONVENGINE_SELECTION": "heuristic", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert (
        run_python(
            f"{PRELUDE}{code}\n        print(ce.default_engine().stats().rankings > 0)", device, env=env
        )
        == "True\n"
    )


def test_jit_grad_jvp_and_vmap(device):
    code = """
        names, geometry = ("NHWC", "HWIO", "NHWC"), {"stride": (2, 1), "padding": ((1, 0), (1, 1))}
        general = jax.lax.conv_general_dilated
        pairs = [
            (
                functools.partial(cej.conv, groups=2, dimension_numbers=names, **geometry),
                lambda x, w: general(x, w, (2, 1), ((1, 0), (1, 1)), None, None, names, 2),
                (2, 6, 5, 4), (3, 2, 2, 6),
            ),
            (
                functools.partial(cej.deconv, stride=2, padding=1, output_padding=1),
                lambda x, w: general(x, w[..., ::-1].swapaxes(0, 1), (1,), ((1, 2),), (2,)),
                (2, 3, 5), (3, 4, 3),
            ),
        ]
        def transformed(function, x, w):
            loss = lambda x, w: jnp.sin(function(x, w)).sum()
            yield function(x, w)
            yield jax.jit(jax.hessian(loss, 1))(x, w)
            for axes in ((0, None), (None, 0), (1, 2)):
                stacks = [a if i is None else jnp.stack([a, 2 * a, -a], i) for a, i in zip((x, w), axes)]
                yield jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), axes))(*stacks)
        for ours, theirs, *shapes in pairs:
            x, w = (jnp.asarray(random(shape)) for shape in shapes)
            close(list(transformed(ours, x, w)), list(transformed(theirs, x, w)))
    """
    check(code, device)


# Each pattern is a function of a convolution and its operands. Ours must give what JAX's own does, with the
# same types, in its value, both gradients and a Hessian's product with a vector. Conv and deconv take turns.
SHARDED = """
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        general = jax.lax.conv_general_dilated
        pairs = itertools.cycle([
            (cej.conv, lambda x, w: general(x, w, (1,), "VALID")),
            (cej.deconv, lambda x, w: general(x, w[..., ::-1].swapaxes(0, 1), (1,), ((2, 2),))),
        ])
        x, w = jnp.asarray(random((8, 4, 6))), jnp.asarray(random((4, 4, 3)))
        def mesh_of(*types):
            return jax.make_mesh((2, 2), ("d", "m"), axis_types=types)
        def compare(pattern, x, w, wrap=jax.jit):
            def outcomes(conv):
                def all_of(x, w):
                    gradient = jax.grad(lambda x, w: jnp.sin(pattern(conv, x, w)).sum(), (0, 1))
                    return pattern(conv, x, w), jax.jvp(gradient, (x, w), (x, w))
                return wrap(all_of)(x, w)
            found, expected = map(outcomes, next(pairs))
            close(found, expected)
            assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
"""


@pytest.mark.long
def test_gradients_under_shard_map():
    code = """
        mesh = mesh_of(AxisType.Auto, AxisType.Auto)
        def mapped(x_spec, w_spec, y_spec, body=lambda conv, x, w: conv(x, w), **options):
            def pattern(conv, x, w):
                specs = {"in_specs": (x_spec, w_spec), "out_specs": y_spec}
                return jax.shard_map(functools.partial(body, conv), mesh=mesh, **specs, **options)(x, w)
            return pattern
        def inner_gradient(conv, x, w):
            return jax.grad(lambda w: jax.lax.pmean(jnp.sin(conv(x, w)).mean(), "d"))(w)
        def gathered_weights(conv, x, w):
            return conv(x, jax.lax.all_gather(w, "d", tiled=True))
        def by_sample(conv, x, w):
            w = jax.lax.pcast(w, "d", to="varying")
            return jax.vmap(jax.grad(lambda w, x: jnp.sin(conv(x[None], w)).sum()), (None, 0))(w, x)
        def in_a_loop(conv, x, w):
            layer = jax.checkpoint(lambda x, _: (jnp.tanh(jnp.tile(conv(x, w), 2)[..., :6]), None))
            return jax.lax.scan(layer, x, length=2)[0]
        def over_filters(conv, x, w):
            return conv(x, w * (1 + jax.lax.axis_index("m")))
        for pattern in (
            mapped(P("d"), P(), P("d")),
            mapped(P(("d", "m")), P(), P(("d", "m"))),
            mapped(P("d"), P(), P("d"), check_vma=False),
            mapped(P("d"), P(), P(), inner_gradient),
            mapped(P("d"), P("d"), P("d"), gathered_weights),
            mapped(P("d"), P(), P("d"), by_sample),
            mapped(P("d"), P(), P("d"), in_a_loop),
            mapped(P(), P(), P(None, "m"), over_filters),
            mapped(P("d"), P(), P("d", "m"), over_filters),
            mapped(P(), P(), P()),
            mapped(P("d"), P(), P("d"), axis_names={"d"}),
        ):
            compare(pattern, x, w)
        compare(mapped(P("d"), P(), P("d")), x, w, wrap=lambda function: function)
    """
    check(SHARDED + code, "cpu")


@pytest.mark.long
def test_gradients_under_pmap_and_a_sharded_jit():
    code = """
        def parallel(conv, x, w):
            return jax.pmap(conv, in_axes=(0, None))(x.reshape(4, 2, 4, 6), w)
        compare(parallel, x, w, wrap=lambda function: function)
        def plain(conv, x, w):
            return conv(x, w)
        def by_sample(conv, x, w):
            return jax.vmap(lambda x: conv(x[None], w)[0])(x)
        for axis_type in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(mesh_of(axis_type, axis_type)):
                for pattern, spec in ((plain, P("d")), (plain, P(("d", "m"))), (by_sample, P("d"))):
                    compare(pattern, jax.device_put(x, spec), jax.device_put(w, P()))
        sharded = jax.device_put(x, NamedSharding(mesh_of(AxisType.Explicit, AxisType.Explicit), P("d")))
        close(cej.conv(sharded, w), general(x, w, (1,), "VALID"))
        with jax.set_mesh(mesh_of(AxisType.Explicit, AxisType.Explicit)):
            x, w = jax.device_put(x, P("d")), jax.device_put(w, P())
            compare(lambda conv, x, w: jax.shard_map(conv, out_specs=P("d"))(x, w), x, w)
    """
    check(SHARDED + code, "cpu")


def test_epilogues_types_and_errors(device):
    code = """
        shapes = (2, 4, 6, 6), (4, 4, 3, 3), (4,), (2, 4, 6, 6)
        reference = ce.Engine(ce.Config(backends=["reference"], cache={"mode": "memory"}))
        cases = [(np.float32, str(name), 1e-4) for name in ce.backend.Activation if name != "prelu"]
        cases += (np.float16, None, 4e-3), (ml_dtypes.bfloat16, "relu", 3e-2)
        cases += [(np.float64, "gelu", 1e-9)]  # Its tanh form is within the bound of float32.
        for dtype, activation, bound in cases:
            x, w, bias, side = (random(shape).astype(dtype) for shape in shapes)
            options = {"padding": "same", "side_input": side, "side_input_scale": -2}
            options["activation"] = activation
            found = jax.jit(lambda scale: cej.conv(x, w, bias, conv_scale=scale, **options))(0.25)
            close(found, reference.conv(x, w, bias, conv_scale=0.25, **options), bound)

        x, w = random(shapes[0]), random(shapes[1])
        for activation in ("clip", "hardsigmoid"):
            options = {"activation": activation, "alpha": 0.1}
            total = lambda beta: cej.conv(x, w, beta=beta, **options).sum()
            expected = reference.conv(x, w, beta=0.375, **options)
            close(jax.jit(lambda beta: cej.conv(x, w, beta=beta, **options))(0.375), expected)
            follows_beta = expected == 0.375 if activation == "clip" else expected % 1 > 0
            assert jax.grad(total)(0.375) == follows_beta.sum() > 0

        large = np.full((1, 64, 4, 4), 50, np.float16)  # Its sums are out of range until they are scaled.
        assert cej.conv(large, large, conv_scale=2**-10).item() == 2500

        x, w, bias = random((2, 6, 4)), random((3, 4, 4)), random(4)
        options = {"activation": "leaky_relu", "alpha": 0.3, "dimension_numbers": ("NWC", "WIO", "NWC")}
        close(cej.conv(x, w, bias, **options), reference.conv(x, w, bias, **options))
        with pytest.raises(ce.ArgumentError, match="out is read-only"):
            reference.conv(x, w, bias, out=jnp.zeros((2, 4, 4)), **options)

        x, w = random(shapes[0]), random(shapes[1])
        assert cej.conv(x[:0], w).shape == (0, 4, 4, 4)
        with pytest.raises(ce.ArgumentError, match="has 3 channels"):
            jax.jit(cej.conv)(x[:, :3], w)
    """
    check(code, device)


def test_it_runs_with_jit_disabled():
    code = """
        import jax, convengine.jax as cej
        x = jax.numpy.ones((1, 2, 3))
        with jax.disable_jit():
            print(cej.conv(x, x).item(), jax.grad(lambda w: cej.conv(x, w).sum())(x).sum())
    """
    assert run_python(code) == "6.0 6.0\n"


@pytest.mark.long
def test_a_gpus_warm_calls_skip_the_dispatcher_until_the_engine_drops_their_launch(device):
    code = """
        from convengine.jax import callback
        callback._is_repeated = lambda on_gpu: True
        names, calls = ("NHWC", "HWIO", "NHWC"), []
        lend = callback._lend
        callback._lend = lambda *given: calls.append(1) or lend(*given)
        def step(convolve):
            loss = lambda x, w: jnp.sin(convolve(x, w, (1, 1), "SAME", dimension_numbers=names)).sum()
            return jax.jit(jax.value_and_grad(loss, (0, 1)))
        ours, theirs = step(cej.conv_general_dilated), step(jax.lax.conv_general_dilated)
        for expected in (9, 9, 9, 18, 18):
            if expected > len(calls):
                ce.default_engine()._launches.clear()
            x, w = random((2, 6, 5, 4)), random((3, 3, 4, 8))
            close(ours(x, w), theirs(x, w))
            assert len(calls) == expected
        ce.default_engine().close()
        with pytest.raises(Exception, match="closed"):
            jax.block_until_ready(ours(x, w))
    """
    check(code, device)

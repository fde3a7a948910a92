"""convengine.jax, beside JAX's own convolution."""

from tests.support import run_python

# JAX's threads would make every later fork of this process unsafe, so each test has a process of its own.
PRELUDE = """
        import functools, sys, jax, jax.numpy as jnp, ml_dtypes, numpy as np, pytest
        import convengine as ce, convengine.jax as cej
        jax.config.update("jax_enable_x64", True)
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


def test_epilogues_types_and_errors(device):
    code = """
        shapes = (2, 4, 6, 6), (4, 4, 3, 3), (4,), (2, 4, 6, 6)
        reference = ce.Engine(ce.Config(backends=["reference"], cache={"mode": "memory"}))
        cases = [(np.float32, str(name), 1e-4) for name in ce.backend.Activation]
        cases += (np.float16, None, 4e-3), (ml_dtypes.bfloat16, "relu", 3e-2)
        for dtype, activation, bound in cases:
            x, w, bias, side = (random(shape).astype(dtype) for shape in shapes)
            options = {"padding": "same", "side_input": side, "side_input_scale": -2}
            options["activation"] = activation
            found = jax.jit(lambda scale: cej.conv(x, w, bias, conv_scale=scale, **options))(0.25)
            close(found, reference.conv(x, w, bias, conv_scale=0.25, **options), bound)
        assert cej.conv(x[:0], w).shape == (0, 4, 4, 4)
        with pytest.raises(ce.ArgumentError, match="has 3 channels"):
            jax.jit(cej.conv)(x[:, :3], w)
    """
    check(code, device)

"""convengine.jax.conv_general_dilated, beside lax's."""

import pytest

from tests.test_jax import check

COMPARE = """
        from jax import lax
        def compare(x_shape, w_shape, *arguments, **options):
            def outcomes(conv, x, w):
                y, pull_back = jax.vjp(lambda x, w: conv(x, w, *arguments, **options), x, w)
                return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))
            sides = cej.conv_general_dilated, lax.conv_general_dilated
            both = jax.jit(lambda x, w: [outcomes(conv, x, w) for conv in sides])
            close(*both(random(x_shape), random(w_shape)))
        def handbacks():
            return ce.default_engine().stats().handbacks
"""

# Gives the problems that reach an engine from now on, each as its kind, its batch and the engine's precision.
RECORD = """
        seen, call = set(), ce.Engine._call
        def recording(engine, kind, arrays, *others):
            seen.add((str(kind), arrays[0].spec.shape[0], engine.config.precision))
            return call(engine, kind, arrays, *others)
        ce.Engine._call, ce.Engine._repeat = recording, lambda *_: None  # A repeat would go round it.
        def problems(work):
            seen.clear()
            jax.block_until_ready(work())
            return set(seen)
"""


def test_it_has_the_meaning_the_errors_and_the_types_of_lax(device):
    code = """
        import inspect
        ours, theirs = sides = cej.conv_general_dilated, lax.conv_general_dilated
        parameters = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in sides]
        assert parameters[0] == [*parameters[1], ("engine", None)]

        compare((2, 6, 5, 4), (2, 3, 2, 6), (2, 1), "SAME_LOWER", None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2)
        numbers = lax.ConvDimensionNumbers((1, 3, 2, 0), (2, 0, 3, 1), (3, 0, 1, 2))
        compare((5, 4, 7, 3), (3, 2, 6, 3), (2, 1), ((-1, 2), (0, 1)), None, None, numbers, 1, 2)
        compare((2, 4, 5), (6, 2, 3), (2,), ((1, -1),), (3,), None, None, 2)
        deconv = problems(lambda: compare((2, 4, 4, 3), (6, 2, 3, 2), (1, 1), ((4, -1), (0, 5)), (2, 3),
                                          feature_group_count=2))
        assert {kind for kind, *_ in deconv} == {"deconv", "deconv_backward_data", "deconv_backward_filter"}

        x, w = random((2, 4, 5)), random((4, 4, 3))
        halves = x.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.bfloat16)
        close(*(f(*halves, (1,), "SAME", preferred_element_type=np.float32) for f in sides), 1e-4)

        engine = ce.Engine(ce.Config(precision="tf32", selection="heuristic"))
        for precision in (None, "highest", ("high", "highest")):
            found = problems(lambda: ours(x, w, (1,), "SAME", precision=precision, engine=engine))
            assert found == {("conv", 2, "standard" if precision else "tf32")}

        for bad in (
            (x, w, (1, 1), "SAME"), (x, w, (1,), "FULL"), (x, w, (1,), "SAME", (2,)), (x, w, (1,), (1,)),
            (x, w[:, :3], (1,), "SAME"), (x, np.float32(w), (1,), "SAME"), (x, w, (1,), ((-9, 0),)),
        ):
            with pytest.raises(Exception) as expected:
                theirs(*bad)
            with pytest.raises(expected.type) as found:
                ours(*bad)
            assert str(found.value) == str(expected.value)
        with pytest.raises(ce.ArgumentTypeError, match="engine is 'fast'"):
            ours(x, w, (1,), "SAME", engine="fast")

        assert handbacks() == 0
        left = (x * 1j, w * 1j, (1,)), (x[..., 0], w[..., 0], ()), (x[..., :2], w, (1,))
        for count, arguments in enumerate(left, 1):
            assert np.array_equal(ours(*arguments, "VALID"), theirs(*arguments, "VALID"))
            assert handbacks() == count
        with pytest.raises(ValueError, match="unique"):  # lax finds this only when it lowers the call.
            ours(x, w, (1,), "SAME", None, None, lax.ConvDimensionNumbers((0, 1, 2), (0, 1, 2), (0, 0, 2)))
    """
    check(COMPARE + RECORD + code, device)


@pytest.mark.long
def test_random_calls_match_lax(device):
    code = """
        import random as choices
        choices.seed(0)
        for _ in range(50):
            count = choices.randint(1, 3)
            def each(*values):
                return [choices.choice(values) for _ in range(count)]
            feature_groups, batch_groups = choices.choice([(1, 1), (2, 1), (3, 1), (1, 2)])
            x = [2 * batch_groups, 2 * feature_groups, *each(1, 4, 5)]
            w = [3 * feature_groups * batch_groups, 2, *each(1, 2, 3)]
            strides, input_dilation = (each(*choices.choice([(1,), (1, 2, 3)])) for _ in range(2))
            dilation, padding = each(1, 2), []
            for n, taps, spread, step in zip(x[2:], w[2:], input_dilation, dilation):
                before = choices.randint(-3, 5)
                least = (taps - 1) * step - (n - 1) * spread - before
                padding.append((before, max(choices.randint(-3, 5), least)))
            if max(input_dilation) == 1 and choices.random() < 0.4:
                padding = choices.choice(["SAME", "SAME_LOWER"])
            specs = [tuple(choices.sample(range(count + 2), count + 2)) for _ in range(3)]
            shapes = ([shape[spec.index(i)] for i in range(count + 2)] for shape, spec in zip((x, w), specs))
            geometry = strides, padding, input_dilation, dilation, lax.ConvDimensionNumbers(*specs)
            print(x, w, geometry, file=sys.stderr)
            compare(*shapes, *geometry, feature_groups, batch_groups)
        assert handbacks() == 0
    """
    check(COMPARE + code, device)


@pytest.mark.long
def test_jvp_and_vmap_match_lax(device):
    code = """
        x, w = random((3, 2, 4, 5)), random((3, 6, 2, 3))
        def outcomes(conv):
            for geometry in (((2,), ((-1, 2),), None), ((1,), ((3, 0),), (2,))):
                layer = lambda x, w: conv(x, w, *geometry, feature_group_count=2)
                gradient = jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), (0, 1))
                yield jax.jvp(gradient, (x[0], w[0]), (x[1], w[1]))
                yield jax.vmap(gradient)(x, w), jax.vmap(gradient, (0, None))(x, w[0])
        close(list(outcomes(cej.conv_general_dilated)), list(outcomes(jax.lax.conv_general_dilated)))
    """
    check(code, device)


@pytest.mark.long
def test_flax_takes_it_as_it_is(device):
    code = """
        from flax import linen as nn
        x = random((2, 7, 6, 4))
        for options in (
            {"strides": 2},
            {"padding": "CIRCULAR", "feature_group_count": 4},
            {"padding": 2, "input_dilation": 2, "kernel_dilation": (1, 2), "precision": "highest"},
        ):
            layer = functools.partial(nn.Conv, 8, (3, 3), param_dtype=np.float64, **options)
            layers = layer(conv_general_dilated=cej.conv_general_dilated), layer()
            weights = layers[0].init(jax.random.key(0), x)
            gradient = jax.grad(lambda layer, weights, x: jnp.sin(layer.apply(weights, x)).sum(), (1, 2))
            close(*(gradient(each, weights, x) for each in layers))
        assert ce.default_engine().stats().handbacks == 0
    """
    check(code, device)


@pytest.mark.long
def test_the_manual_translates_the_padding_of_conv_transpose():
    code = """
        for k, s in itertools.product((1, 2, 3, 4), (1, 2, 3)):
            x, w, p, q, extra = random((1, 5, 2)), random((k, 2, 3)), 1, 2, s - 1
            for padding, is_consistent, options in (
                ("VALID", False, {"output_padding": max(s - k, 0)}),
                ("SAME", False, {"padding": "same"}),
                ([(k - 1 - p, k - 1 - q + extra)], False, {"padding": [(p, q)], "output_padding": extra}),
                ([(p, q)], True, {"padding": [(p, q)]}),
            ):
                found = cej.deconv(x, w, stride=s, dimension_numbers=("NWC", "WIO", "NWC"), **options)
                theirs = functools.partial(jax.lax.conv_transpose, use_consistent_padding=is_consistent)
                close(found, theirs(x, w[::-1], (s,), padding))
    """
    check(code, "cpu")

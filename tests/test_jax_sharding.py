"""Under a sharded `jit`, each device convolves its own samples."""

import pytest

from tests.test_jax import check
from tests.test_jax_lax import RECORD

# `batches` compares a layer's value and gradients with lax's, and gives the batch sizes that the engine saw.
BATCHES = """
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        def mesh_of(*types):
            return jax.make_mesh((2, 2), ("d", "m"), axis_types=types)
        auto, explicit = mesh_of(AxisType.Auto, AxisType.Auto), mesh_of(AxisType.Explicit, AxisType.Explicit)
        def plain(conv, x, w):
            return conv(x, w, (1,), "SAME")
        def batches(mesh, x_spec, w_spec=P(), layer=plain, batch=8, may_gather=False):
            x = jax.device_put(random((batch, 4, 6)), NamedSharding(mesh, x_spec))
            w = jax.device_put(random((4, 4, 3)), NamedSharding(mesh, w_spec))
            def outcomes(conv, x, w):
                y, pull_back = jax.vjp(functools.partial(layer, conv), x, w)
                return y, pull_back(jnp.sin(y))
            ours, theirs = (
                jax.jit(functools.partial(outcomes, conv))
                for conv in (cej.conv_general_dilated, jax.lax.conv_general_dilated)
            )
            ours = ours.lower(x, w).compile()
            sizes = {size for _, size, _ in problems(lambda: ours(x, w))}
            found = ours(x, w)
            # On whole arrays, since JAX 0.10's own dx is wrong when channels and a spatial axis are divided.
            close(found, theirs(np.asarray(x), np.asarray(w)))
            if mesh.explicit_axes:
                y = jax.jit(functools.partial(layer, jax.lax.conv_general_dilated))(x, w)
                assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, (y, (x, w)))
            assert may_gather or "all-gather" not in ours.as_text()
            assert ce.default_engine().stats().handbacks == 0
            return sizes
"""


def test_each_device_convolves_its_own_samples():
    code = """
        assert batches(auto, P(("d", "m"))) == {2}
        assert batches(auto, P("m")) == {4}
        with jax.set_mesh(explicit):
            assert batches(explicit, P("d")) == {4}
        alone = jax.jit(cej.conv).lower(random((8, 4, 6)), random((4, 4, 3)))
        assert "Partitioning" not in alone.as_text()
    """
    check(RECORD + BATCHES + code, "cpu")


@pytest.mark.long
@pytest.mark.parametrize("uses_shardy", [True, False])
def test_any_automatic_sharding_is_right(uses_shardy):
    code = f"""
        jax.config.update("jax_use_shardy_partitioner", {uses_shardy})
        assert batches(auto, P(("m", "d"))) == {{2}}
        assert batches(auto, P()) == {{8}}
        assert batches(auto, P("d"), batch=6) == {{3}}
        backwards = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("d",))
        assert batches(backwards, P("d")) == {{2}}
        for x_spec, w_spec in ((P("d", "m"), P()), (P("m", None, "d"), P()), (P("d"), P("d", "m"))):
            assert batches(auto, x_spec, w_spec, may_gather=True) == {{4}}
        batches(auto, P(None, "d", "m"), P(None, "d"), may_gather=True)
        def uneven(conv, x, w):
            return plain(conv, jax.lax.with_sharding_constraint(x[:7], NamedSharding(auto, P(("d", "m")))), w)
        batches(auto, P("d"), layer=uneven, may_gather=True)
        def on_two_meshes(conv, x, w):
            line = jax.sharding.Mesh(auto.devices.ravel(), ("all",))
            return plain(conv, jax.lax.with_sharding_constraint(x, NamedSharding(line, P("all"))), w)
        batches(auto, P(("d", "m")), layer=on_two_meshes)
    """
    check(RECORD + BATCHES + code, "cpu")


@pytest.mark.long
def test_samples_stay_divided_under_other_transforms():
    code = """
        def deconv(conv, x, w):
            return conv(x, w, (1,), ((3, 1),), (2,))
        def by_sample(conv, x, w):
            return jax.vmap(lambda x: plain(conv, x[None], w)[0])(x)
        def in_a_loop(conv, x, w):
            layer = jax.checkpoint(lambda x, _: (jnp.tanh(plain(conv, x, w)), None))
            return jax.lax.scan(layer, x, length=2)[0]
        for mesh in (auto, explicit, mesh_of(AxisType.Explicit, AxisType.Auto)):
            with jax.set_mesh(mesh):
                for layer in (deconv, by_sample, in_a_loop):
                    assert batches(mesh, P(("d", "m")), layer=layer) == {2}, (mesh, layer)
        def chosen(conv, x, w):
            spec = P("d", "m") if jax.typeof(x).sharding.spec[0] else None  # Whole arrays have no need of it.
            return conv(x, w, (1,), "SAME", out_sharding=spec)
        def partly_manual(conv, x, w):
            specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "axis_names": {"d"}}
            if not jax.typeof(x).sharding.spec[0]:
                return plain(conv, x, w)
            return jax.shard_map(functools.partial(plain, conv), **specs)(x, w)
        assert batches(explicit, P("d")) == {4}  # With no mesh set.
        with jax.set_mesh(explicit):
            assert batches(explicit, P("d", "m"), P("m"), chosen, may_gather=True) == {4}
            assert batches(explicit, P(("d", "m")), layer=partly_manual, may_gather=True) <= {2, 4}
            x, ws = random((8, 4, 6)), random((3, 4, 4, 3))
            divided = jax.device_put(x, P("d"))
            def over_weights(conv, x):
                return jax.vmap(jax.grad(lambda w, x: jnp.sin(conv(x, w)).sum(), (0, 1)), (0, None))(ws, x)
            def over_inputs(conv, x):
                return jax.vmap(lambda x: conv(x, ws[0]))(jnp.stack([x, -x, 2 * x]))
            for pattern in (over_weights, over_inputs):
                expected = pattern(lambda x, w: jax.lax.conv(x, w, (1,), "VALID"), x)
                close(jax.jit(pattern, static_argnums=0)(cej.conv, divided), expected)
    """
    check(RECORD + BATCHES + code, "cpu")

"""The passes that optimise a network. Each keeps its meaning, whichever others have run."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from convengine.graph.nodes import Network
from convengine.graph.passes.activations import recognise_activations
from convengine.graph.passes.affines import fold_affines
from convengine.graph.passes.chains import fuse_chains
from convengine.graph.passes.concats import nest_concats
from convengine.graph.passes.constants import fold_constants
from convengine.graph.passes.epilogues import fuse_epilogues
from convengine.graph.passes.gates import fuse_gates
from convengine.graph.passes.integers import decode_outputs, dequantize_weights, fuse_rounding, hoist_rounding
from convengine.graph.passes.norms import recognise_norms
from convengine.graph.passes.padding import fold_padding
from convengine.graph.passes.prologues import fuse_prologues
from convengine.graph.passes.tables import fuse_tables, tabulate
from convengine.graph.passes.upsampling import fold_upsampling
from convengine.graph.passes.views import merge_views

Pass = Callable[[Network], Network]

_FOLDS: tuple[Pass, ...] = (
    fold_constants,
    recognise_activations,
    recognise_norms,
    merge_views,
    hoist_rounding,
    nest_concats,
    fold_padding,
    fold_affines,
)
# Chains come late, since the others match formulas of one term.
_FUSIONS: tuple[Pass, ...] = fuse_epilogues, fuse_prologues, fuse_chains
PASSES = (*_FOLDS, *_FUSIONS, tabulate, fuse_rounding)
GPU_PASSES = (
    *_FOLDS,
    tabulate,
    fuse_tables,
    *_FUSIONS,
    fold_upsampling,
    decode_outputs,
    fuse_rounding,
    fuse_gates,
)


def optimised(network: Network, passes: Iterable[Pass] = PASSES) -> Network:
    """The network after those passes."""
    network = dequantize_weights(network)
    for each in passes:
        network = each(network)
    return network

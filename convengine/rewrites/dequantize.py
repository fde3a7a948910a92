"""A quantized problem in float32, which every device has."""

from dataclasses import replace

from convengine.ir.epilogue import Epilogue
from convengine.ir.formula import Formula, FormulaWriter, Function
from convengine.ir.problem import Problem
from convengine.ir.tensor import DType, Layout
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, Transform
from convengine.rewrites.view import View
from convengine.runtimes.graph_steps import Lookup


class Dequantize(Rewrite):
    """Convolves the integers as floats, and scales the sums afterwards.

    Unscaled, the factors are exact in float32 and in TF32, and so are direct sums of up to 2**24.
    """

    name = "dequantize"
    takes_integers = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name, notes=frozenset([Note.UNLIKELY]))] if problem.encodings else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        assert problem.encodings
        lowering = Lowering(problem)
        x, y = (lowering.temporary(spec.dense(dtype=DType.FLOAT32)) for spec in (problem.x, problem.y))
        lowering.pointwise(
            x, [lowering.operands["x"]], Formula(), None, problem.encodings.x._replace(scale=1.0)
        )
        w = lowering.converted(lowering.operands["w"], problem.w.dense(dtype=DType.FLOAT32))
        lowering.compute({"x": x, "w": w, "y": y}, replace(problem, epilogue=Epilogue(), encodings=None))
        requantize(lowering, y)
        return lowering


def requantize(lowering: Lowering, sums: View) -> None:
    """Adds the steps that turn unscaled sums, which they may overwrite, into a quantized problem's result."""
    operands, epilogue, encodings = lowering.operands, lowering.problem.epilogue, lowering.problem.encodings
    assert encodings
    sources = [sums, *(operands[role] for role in ("w_scale", "bias") if role in operands)]
    writer = FormulaWriter(len(sources))
    value = writer.add(Function.MULTIPLY, 0, writer.times(1, encodings.x.scale * epilogue.conv_scale))
    if epilogue.bias:
        writer.add(Function.ADD, value, 2)
    scaled = lowering.temporary(sums.spec.dense(dtype=DType.UINT8)) if encodings.sums else sums
    lowering.pointwise(scaled, sources, writer.formula, encodings.sums and encodings.sums.unsigned)
    if encodings.table:
        row = View(
            scaled.buffer,
            scaled.spec.dense(Layout.ROW_MAJOR, shape=(1, scaled.spec.size)),
            scaled.offset_bytes,
        )
        lowering.add(Transform(Lookup(row.spec, row.spec, encodings.entries), {"y": row, "x": row}))

    sources = [scaled, *(operands[role] for role in ("side_input", "slope") if role in operands)]
    writer = FormulaWriter(len(sources))
    value = (
        writer.add(Function.ADD, 0, writer.times(1, epilogue.side_input_scale)) if epilogue.side_input else 0
    )
    writer.activate(value, epilogue, len(sources) - 1)
    rounded = encodings.table or encodings.sums
    lowering.pointwise(
        operands["y"],
        sources,
        writer.formula,
        encodings.y,
        rounded and rounded.unsigned,
        encodings.side_input,
    )

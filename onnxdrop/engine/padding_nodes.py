"""What `Padding` does for a live run, as the nodes of an export."""

from onnxdrop.engine.program import Output
from onnxdrop.graph.flow import Tape
from onnxdrop.graph.geometry import Geometry


class PaddingNodes:
    """
    Attributes:
        padded: the tensors that stand for the model's inputs. It is empty if the net takes any size, or only one.
    """

    def __init__(self, tape: Tape, geometry: Geometry | None, ranks: dict[str, int]) -> None:
        self._tape, self._maps, self.padded = tape, geometry.maps if geometry else {}, dict[str, str]()
        if geometry is None or not self._maps or (taken := geometry.remainders()).all():
            return
        op, multiple = tape.op, tape.constant([taken.shape[1]])
        rank = ranks[geometry.image.name]
        over = [op("Mod", tape.size(geometry.image.name, rank + axis), multiple) for axis in geometry.axes]
        refused = (op("Gather", tape.constant(~table), each) for table, each in zip(taken, over, strict=True))
        # 1 if either side is refused. Min takes no integers before opset 12.
        is_needed = op("Div", op("Add", op("Add", *refused), tape.constant([1])), tape.constant([2]))
        self._added = [
            tape.constant([0]) if fixed else op("Mul", op("Mod", op("Sub", multiple, each), multiple), is_needed)
            for each, fixed in zip(over, geometry.fixed, strict=True)
        ]
        for name in geometry.alike:
            widths = [tape.constant([0])] * (2 * ranks[name])
            for axis, added in zip(geometry.axes, self._added, strict=True):
                widths[axis] = added
            self.padded[name] = op("Pad", name, op("Concat", *widths, axis=0), mode="edge")

    def cut(self, name: str, output: Output, field: str, tensor: str) -> str:
        """A field with its rows first, without the cells that lie wholly over padding."""
        if not self.padded or name not in self._maps:
            return tensor
        tape, found, dropped = self._tape, self._maps[name], output.dropped_axis(field)
        for from_end, added, scale in zip(found.axes, self._added, found.scale, strict=True):
            axis = len(output.place.shape) + 1 + from_end
            axis -= dropped is not None and dropped < axis
            cells = tape.op("Mul", added, tape.constant([scale.numerator]))
            stop = tape.op("Sub", tape.size(tensor, axis), tape.op("Div", cells, tape.constant([scale.denominator])))
            tensor = tape.op("Slice", tensor, tape.constant([0]), stop, tape.constant([axis]))
        return tensor

"""A model-local function, written in ONNX's text format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import FunctionProto, helper, numpy_helper, parser


@dataclass(frozen=True)
class Definition:
    """
    Attributes:
        signature: such as `<site> (X) => (Y)`.
        body: its nodes, which must be valid in every opset from `opset` up.
        constants: tensors that the body may name, in capitals. Those that it does name become Constant nodes.
    """

    domain: str
    name: str
    opset: int
    signature: str
    body: str
    constants: Mapping[str, Any]

    @property
    def attributes(self) -> list[str]:
        return re.findall(r"\w+", self.signature.partition("(")[0])

    def build(self, opset: int) -> FunctionProto:
        """The checker wants a function to import the same opset as its model."""
        function = parser.parse_function(f"{self.name} {self.signature} {{ {self.body} }}")
        function.domain = self.domain
        function.opset_import.add(domain="", version=opset)
        named = set(re.findall(r"\w+", re.sub("#.*", "", self.body)))
        for name, value in self.constants.items():
            if name in named:
                tensor = numpy_helper.from_array(np.asarray(value))
                function.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        return function

"""PyTorch modules as ONNX files, by either exporter."""

import contextlib
import io
import warnings

EXPORTERS = ("torchscript", "dynamo")
MODES = ("eval", "train")


def export_text(model, output, path, mode="eval", exporter="torchscript", opset=None):
    """Export a transformers model that reads input_ids and attention_mask, keeping one output or a tuple of them."""
    import torch

    class Text(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            found = self.model(input_ids=input_ids, attention_mask=attention_mask)
            return found[output] if isinstance(output, str) else tuple(found[name] for name in output)

    # A padded example, or tracing takes the short cut for a mask of ones.
    mask = torch.ones(3, 7, dtype=torch.int64)
    mask[1, 5:] = 0
    examples = {"input_ids": torch.arange(21).reshape(3, 7), "attention_mask": mask}
    export(Text(), examples, output, path, mode, exporter, axes={0: "batch", 1: "length"}, opset=opset)


def export_vision(model, size, path, mode="eval", exporter="torchscript", opset=None):
    """Export a transformers image classifier."""
    import torch

    class Vision(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).logits

    export(Vision(), {"pixel_values": torch.zeros(2, 3, size, size)}, "logits", path, mode, exporter, opset=opset)


def export(module, examples, output, path, mode="eval", exporter="torchscript", axes=None, opset=None):
    """Export a PyTorch module. `examples` holds its inputs by name, and `axes` names the dynamic axes of each."""
    import onnx
    import torch

    assert mode in MODES
    assert exporter in EXPORTERS
    axes = axes or {0: "batch"}
    module.train(mode == "train")
    arguments = tuple(examples.values())
    names = {"input_names": list(examples), "output_names": [output] if isinstance(output, str) else list(output)}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        if exporter == "dynamo":
            shapes = tuple(dict(axes) for _ in examples)
            program = torch.onnx.export(module, arguments, dynamic_shapes=shapes, opset_version=opset, **names)
            onnx.save(program.model_proto, path)
        else:
            torch.onnx.export(
                module,
                arguments,
                path,
                dynamo=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=mode == "eval",
                dynamic_axes=dict.fromkeys(examples, axes),
                opset_version=opset or 17,
                **names,
            )

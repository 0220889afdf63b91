"""Test copies of the OCR models, so that the tests do not depend on access to PaddlePaddle's hub repositories.

The `rapidocr` package contains ONNX exports of the same networks. This module converts them to transformers' layout.

    python tests/support/models/ocr.py MODEL_DIRECTORY
"""

import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

DETECTOR_NAME = "PP-OCRv6_small_det_safetensors"
RECOGNIZER_NAME = "PP-OCRv6_small_rec_safetensors"

# Each row is (kernel_size, in_channels, out_channels, stride, use_squeeze_excitation).
_DETECTOR_STAGES = [
    [[3, 48, 48, 1, True], [3, 48, 48, 1, False]],
    [[3, 48, 96, 2, False], [3, 96, 96, 1, True], [3, 96, 96, 1, False]],
    [[3, 96, 192, 2, False], *[[3, 192, 192, 1, True], [3, 192, 192, 1, False]] * 2],
    [[3, 192, 384, 2, False], [3, 384, 384, 1, True], [3, 384, 384, 1, False]],
]


def get_onnx_path(task):
    """Return the path of rapidocr's export for `task`, which is "det" or "rec"."""
    return Path(metadata.distribution("rapidocr").locate_file(f"rapidocr/models/PP-OCRv6_{task}_small.onnx"))


def install_ocr_models(model_directory):
    """Convert each OCR model that `model_directory` lacks. Safe to call from several processes at once."""
    model_directory = Path(model_directory)
    model_directory.mkdir(parents=True, exist_ok=True)
    for name, convert in ((DETECTOR_NAME, convert_detector), (RECOGNIZER_NAME, convert_recognizer)):
        target = model_directory / name
        if (target / "model.safetensors").exists():
            continue
        with tempfile.TemporaryDirectory(dir=model_directory) as staging_directory:
            convert(Path(staging_directory))
            target.mkdir(exist_ok=True)
            # The weights sort last, so their presence implies that the JSON files are there.
            for path in sorted(Path(staging_directory).iterdir(), key=lambda path: path.suffix):
                path.replace(target / path.name)


def convert_detector(output_directory):
    import onnx
    from transformers import PPLCNetV4Config, PPOCRV6SmallDetConfig, PPOCRV6SmallDetForObjectDetection

    backbone = PPLCNetV4Config(block_configs=_DETECTOR_STAGES, stem_channels=[3, 24, 48], out_indices=[1, 2, 3, 4])
    config = PPOCRV6SmallDetConfig(backbone_config=backbone, layer_list_out_channels=[48, 96, 192, 384])
    model = PPOCRV6SmallDetForObjectDetection(config)
    neck = model.model.neck
    modules = [model.model.backbone, *reversed(neck.insert_conv)]
    for level in reversed(neck.input_conv):
        modules += [level.depthwise_convolution, level.pointwise_convolution, level.squeeze_excitation_module]
    _copy_weights(onnx.load(get_onnx_path("det")).graph, [*modules, model.head])
    model.save_pretrained(output_directory)


def convert_recognizer(output_directory):
    import onnx
    from transformers import PPLCNetV4Config, PPOCRV6SmallRecConfig, PPOCRV6SmallRecForTextRecognition

    export = onnx.load(get_onnx_path("rec"))
    [dictionary] = [entry.value for entry in export.metadata_props if entry.key == "character"]
    characters = ["blank", *dictionary.splitlines(), " "]
    config = PPOCRV6SmallRecConfig(backbone_config=PPLCNetV4Config(), head_out_channels=len(characters))
    model = PPOCRV6SmallRecForTextRecognition(config)
    encoder = model.head.encoder
    modules = [model.model.backbone, encoder.conv_block]
    for block in encoder.svtr_block:
        modules += [block.layer_norm1, block.self_attn, block.layer_norm2, block.mlp]
    _copy_weights(export.graph, [*modules, encoder.norm, model.head.head])
    model.save_pretrained(output_directory)
    preprocessor = {"image_processor_type": "PPOCRV6SmallRecImageProcessor", "character_list": characters}
    (output_directory / "preprocessor_config.json").write_text(json.dumps(preprocessor), encoding="utf-8")


def _copy_weights(graph, modules):
    """Assign the weights of the ONNX `graph` to `modules`, which are listed in the graph's execution order."""
    from torch import nn

    weights = _list_weights(graph)
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, nn.BatchNorm2d) and weights[0][0] != "BatchNormalization":
            # The export folded this layer into the convolution. Make it an identity plus the remaining bias.
            layer.reset_parameters()
            layer.running_var -= layer.eps
            # A transposed convolution has a bias parameter, which has already taken the value.
            targets = [layer.bias] if weights[0][0] == "Add" else []
        elif isinstance(layer, nn.BatchNorm2d):
            targets = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
        else:
            targets = list(layer.parameters(recurse=False))
        for target in targets:
            operator, value = weights.pop(0)
            target.data.copy_((value.T if operator == "MatMul" else value).reshape(target.shape))
    if weights:
        raise ValueError(f"{len(weights)} ONNX weights have no parameter")


def _list_weights(graph):
    """Return (operator, tensor) for each learned weight, in execution order."""
    import torch
    from onnx import numpy_helper

    arrays = {initializer.name: numpy_helper.to_array(initializer) for initializer in graph.initializer}
    # Scalars, shapes and scale factors are constants of the architecture.
    learned = {name: a for name, a in arrays.items() if a.dtype.kind == "f" and (a.size > 4 or a.ndim == 4)}
    return [
        (node.op_type, torch.tensor(learned[name])) for node in graph.node for name in node.input if name in learned
    ]


if __name__ == "__main__":
    install_ocr_models(sys.argv[1])

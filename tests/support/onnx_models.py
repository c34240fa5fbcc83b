"""What the ONNX tests share: writing small models, and running a file in gradloom and in ONNX Runtime."""

import gradloom as gl
import numpy as np
import onnx
import onnx.parser
import onnxruntime


def write_model(path, text, opset=18, **initializers):
    """`text` is a graph, and any functions, in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    onnx.save(model, path)
    return path


def runtime_session(path, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_model(ctx, model, feeds):
    outputs = model(**{name: ctx.input(array.shape, array.dtype, name) for name, array in feeds.items()})
    graph = ctx.graph(*outputs) if isinstance(outputs, tuple) else ctx.graph(outputs)
    used = {node.name for node in graph.nodes}
    results = graph.run({name: array for name, array in feeds.items() if name in used})
    return list(results) if isinstance(outputs, tuple) else [results]


def check_run(model, session, feeds, tolerance=1e-5):
    """`model.run` against ONNX Runtime, dtypes and shapes included."""
    results = model.run(feeds)
    for got, wanted in zip(results if isinstance(results, tuple) else [results], session.run(None, feeds), strict=True):
        allowed = tolerance if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, allowed, allowed, strict=True)


def run_both(path, feeds):
    """gradloom's outputs, and ONNX Runtime's."""
    ctx = gl.Context(threads=1)
    return run_model(ctx, gl.onnx.load(ctx, path), feeds), runtime_session(path).run(None, feeds)

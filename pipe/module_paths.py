"""Works out the dotted path of the module that a node belongs to, from what its exporter wrote."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

_QUOTED = re.compile(r"'([^']*)'")
_NO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"
_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")
_MAX_MERGED = 4
_KERAS_MAIN_OPS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "depthwise",
    "FULLY_CONNECTED": "MatMul",
}


def module_of_node(name: str, op: str, metadata: Mapping[str, str]) -> str | None:
    """The module of an ONNX node: from PyTorch's metadata if it has any, else from its name."""
    # Both list the modules from the root inwards, each by its whole path, and then the node.
    if (listed := metadata.get("pkg.torch.onnx.name_scopes")) is not None:
        scopes = _QUOTED.findall(listed)
    elif ": " in (listed := metadata.get("namespace", "")):
        scopes = [entry.partition(": ")[0] for entry in listed.split("/")]
    else:
        return module_of_name(name, op)
    return scopes[-2] if len(scopes) > 1 and scopes[-2] not in ("", _NO_SCOPE) else None


def module_of_name(name: str, op: str) -> str | None:
    """The module in a name such as `/encoder/layer.0/query/MatMul` or `layer1.0.conv1`."""
    if "/" in name and "::" in name:  # OpenVINO's: `__module.layer.0/aten::linear/MatMul`
        scopes = takewhile(lambda scope: "::" not in scope, name.split("/")[:-1])
        return _joined(scope.removeprefix("__module").lstrip(".") for scope in scopes)
    if "/" in name:
        return _joined(name.split("/")[:-1])
    parts = name.split(".")
    if len(parts) == 1 or (parts[-2] == op and parts[-1].isdigit()):  # as in `p2o.Conv.12`
        return None
    names_op = parts[-1].rstrip("0123456789").removesuffix("_") == op
    return _joined(parts[:-1]) if names_op else name


def module_of_tflite_tensor(name: str, op: str) -> str | None:
    """The module of the TFLite operator that writes this tensor.

    The converter lists the nodes that it fused: the activation first, then among others the nodes
    of any layer that shares a constant, and the operator's own after those.
    """
    nodes = name.split(";")
    leaves = [node.rpartition("/")[2].rstrip("0123456789_") for node in nodes]
    pairs = list(zip(nodes, leaves, strict=True))
    own = [node for node, leaf in pairs if leaf == _KERAS_MAIN_OPS.get(op)]
    others = [node for node, leaf in pairs if leaf != "Relu"]
    return _joined((own[-1:] or others or nodes)[0].split("/")[:-1])


def common_module(modules: Iterable[str | None]) -> str | None:
    """The innermost module that holds all of these. Those that are None are passed over."""
    levels = zip(*(module.split(".") for module in modules if module), strict=False)
    return ".".join(names[0] for names in takewhile(lambda x: len({*x}) == 1, levels)) or None


def merged_module(modules: Sequence[str | None]) -> str | None:
    """The module of layers that were merged into one: `mlp.gate+up` for `mlp.gate` and `mlp.up`.

    Unless they are a few modules with one parent, it is the module that holds them all.
    """
    common, paths = common_module(modules), [(x or "").rpartition(".") for x in modules]
    if common and len(paths) <= _MAX_MERGED and all(parent == common for parent, _, _ in paths):
        return f"{common}.{'+'.join(dict.fromkeys(name for _, _, name in paths))}"
    return common


def _joined(scopes: Iterable[str]) -> str | None:
    """Join scopes with dots. TorchScript names an item after its container: `stage/stage.0`."""
    kept: list[str] = []
    for scope in scopes:
        if kept and scope.startswith(f"{kept[-1]}."):
            kept[-1] = scope
        elif scope and not _CALL.fullmatch(scope):
            kept.append(scope)
    return ".".join(kept) or None

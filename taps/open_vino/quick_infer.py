"""The `InferRequest.infer` that records a short model's calls in the fewest steps.

OpenVINO leaves the caches so cold that a further frame costs 1 µs. So this takes the place of
OpenVINO's own frame, which is one statement, and is used only if that is the statement it repeats.
"""

import inspect
from time import monotonic_ns
from typing import Any

from ...pipe.service.recording.caller import this_thread
from ..injection.interruptions import pass_on_interruption
from ..injection.wrapping import Method
from ..recording.calls import QUICK, Detail

_PLAIN_NAMES = "OVDict", "super", "infer", "_data_dispatch"
_PLAIN_KEYWORDS = [("is_shared",), ("share_outputs", "decode_strings")]


def with_quick_calls(infer_any: Method, plain: Method, request_type: type) -> Method:
    """Return an `infer` that makes the calls that a model expects. `infer_any` gets the rest."""

    def infer(
        request: Any, inputs: Any = None, share_inputs: bool = False, share_outputs: bool = False,
        *, decode_strings: bool = True,
    ) -> Any:  # fmt: skip
        try:
            signature, key, shape = request._layertap_model.expected
            is_quick = signature is not None and signature.quick_calls > 0 and (
                key is None or (inputs if key is ... else inputs[key]).shape == shape
            )  # fmt: skip
        except Exception as error:
            pass_on_interruption(error)
            is_quick = False
        if not is_quick:
            return infer_any(
                request, inputs, share_inputs, share_outputs, decode_strings=decode_strings
            )
        # This is `Signature.quick_call`, for a program without tracing.
        signature.quick_calls -= 1
        model = signature.model
        detail = None
        start_ns = monotonic_ns()
        model.running += 1
        try:
            tensors = to_tensors(request, inputs, is_shared=share_inputs)
            return results_type(
                native(request, tensors, share_outputs=share_outputs, decode_strings=decode_strings)
            )
        except BaseException as error:
            detail = Detail(error_type=type(error).__name__)
            raise
        finally:
            model.running -= 1
            model.queue += signature, start_ns, monotonic_ns(), this_thread.id, QUICK, None, detail

    if not inspect.isfunction(plain) or not _is_repeated_by(infer, plain):
        return infer_any
    results_type, to_tensors = plain.__globals__["OVDict"], plain.__globals__["_data_dispatch"]
    native = super(request_type, request_type).infer  # type: ignore[arg-type]
    return infer


def _is_repeated_by(infer: Method, plain: Method) -> bool:
    """Whether OpenVINO's method has the parameters of ours, and the body that ours stands for."""
    ours, theirs = (
        [(x.name, x.default) for x in inspect.signature(method).parameters.values()][1:]
        for method in (infer, plain)
    )
    keywords = [value for value in plain.__code__.co_consts if type(value) is tuple]
    return (ours, plain.__code__.co_names, keywords) == (theirs, _PLAIN_NAMES, _PLAIN_KEYWORDS)

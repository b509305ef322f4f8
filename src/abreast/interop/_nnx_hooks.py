"""The inference mode of NNX modules. Loaded once NNX has been imported."""

from flax import nnx

from abreast.trees import INFERENCE_MODES


def _for_inference(module: nnx.Module) -> nnx.Module:
    copy = nnx.clone(module)
    copy.eval()  # type: ignore[no-untyped-call]
    return copy


INFERENCE_MODES[nnx.Module] = _for_inference

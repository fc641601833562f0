"""A block-sparse product and a Keras layer for TensorFlow. docs/jax.md is the manual."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import save_context  # no public function tells of an export

from . import _native, _settings
from ._errors import InputError
from ._frameworks import adopt
from ._layers import Layer, Request
from ._mask import Mask, checked_mask
from ._products import FORWARD, Product, check_shapes, check_type

__all__ = ["BlockSparseDense", "linear"]

_CACHED_LAYERS = 1024


@functools.lru_cache(_CACHED_LAYERS)
def _layer(
    product: Product, like: Mask, places: bytes, device: str, dtype: str, _: _settings.Settings
) -> Layer:
    """`places` are those of the mask, which has the shape and the block of `like`."""
    own = np.frombuffer(places, np.int64)
    if (np.diff(own, prepend=-1, append=math.prod(like.grid)) <= 0).any():
        raise InputError(f"the layer's variable `places` is no mask of the grid {like.grid}")
    request = Request([like._with_places(own)], device, dtype, product.name, live=True)
    return Layer(request, f"batch {product.operands}")


def _launch(product: Product, like: Mask, places: Any, first: Any, second: Any) -> Any:
    """On eager tensors."""
    for name, operand in zip(product.takes, (first, second), strict=True):
        if name != "values" and operand.shape[-1] != like.shape[name == "x"]:
            raise InputError(f"{name} is {tuple(operand.shape)}, but the mask is {like.shape}")
    framework, batch = adopt(first)[1], math.prod(first.shape[:-1])
    result = framework.empty(first, product.shape(like, first.shape), first.dtype.name)
    views = [framework.view(each, None) for each in (first, second)]
    views.append(framework.writable_view(result, None))
    device, dtype = views[0].device, views[0].dtype
    layer = _layer(product, like, places.numpy().tobytes(), device, dtype, _settings.current)
    size = layer.workspace_for(batch)
    workspace = framework.writable_view(framework.empty(first, (size,), "uint8"), None)
    layer.launch(0, workspace.address, size, batch, *(view.address for view in views))
    if device != "cpu":
        _native.call("library_synchronize", _settings.library(device))
    return framework.filled(first, result)


def _apply(product: Product, like: Mask, places: Any, *operands: Any) -> Any:
    @tf.custom_gradient
    def run(first: Any, second: Any) -> Any:
        def gradients(cotangent: Any) -> list[Any]:
            dense = tf.convert_to_tensor(cotangent)  # a gather gives IndexedSlices
            transposes = (product.transposed(i, (first, second), dense) for i in (0, 1))
            return [_apply(other, like, places, *own) for other, own in transposes]

        launch = functools.partial(_launch, product, like)
        if tf.executing_eagerly():
            return launch(places, first, second), gradients
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise InputError("XLA cannot compile a block-sparse product; set jit_compile=False")
        result = tf.py_function(launch, [places, first, second], first.dtype)
        result.set_shape(product.shape(like, first.shape))
        return result, gradients

    return run(*operands)


def _dense_product(like: Mask, places: Any, x: Any, values: Any) -> Any:
    """In TensorFlow's own operations, since a SavedModel cannot hold a Python function."""
    (rows, cols), (height, width) = like.grid, like.block
    tiles = tf.scatter_nd(places[:, None], values, (rows * cols, height, width))
    tiles = tf.transpose(tf.reshape(tiles, (rows, cols, height, width)), (1, 3, 0, 2))
    whole = tf.reshape(tiles, (cols * width, rows * height))
    return tf.tensordot(x, whole[: like.shape[1], : like.shape[0]], 1)


def _linear(like: Mask, places: Any, x: Any, values: Any, bias: Any) -> Any:
    x = tf.convert_to_tensor(x)
    check_type(x.dtype.name)
    values, bias = (each if each is None else _in_type_of(x, each) for each in (values, bias))
    if x.shape.rank is None:
        raise InputError("the rank of x is unknown; give it with tf.ensure_shape")
    check_shapes(like, x, values, bias)
    run = _dense_product if save_context.in_save_context() else functools.partial(_apply, FORWARD)
    y = run(like, tf.convert_to_tensor(places), x, values)
    return y if bias is None else y + bias


def linear(x: Any, values: Any, mask: Mask, bias: Any = None) -> Any:
    """Computes `x @ W.T + bias` for a block-sparse W, in the type of x.

    Args:
        x: (..., the mask's columns).
        values: W's stored blocks in the mask's order: (blocks, block rows, block columns).
        bias: (the mask's rows).
    """
    return _linear(mask, checked_mask(mask)._places(), x, values, bias)


@keras.saving.register_keras_serializable("maskforge")
class BlockSparseDense(keras.layers.Layer):
    """`keras.layers.Dense` whose kernel has only the blocks of a mask, whose rows are the units.

    Attributes:
        kernel: The stored blocks, (blocks, block rows, block columns).
        places: Each one's index in the flattened grid. It is a variable, so that whatever saves or
            copies the weights takes their mask along.
    """

    def __init__(
        self,
        mask: Mask,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        **options: Any,
    ) -> None:
        """Initializers that scale by the fans get those that the mask leaves."""
        if keras.backend.backend() != "tensorflow":
            raise InputError("BlockSparseDense needs KERAS_BACKEND=tensorflow; see maskforge.jax")
        super().__init__(**options)
        self._like, self.use_bias = checked_mask(mask), use_bias
        self.activation = keras.activations.get(activation)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: mask.shape[1]})
        self.supports_masking = True
        self.supports_jit = False

    @property
    def mask(self) -> Mask:
        return self._like._with_places(self.places.numpy()) if self.built else self._like

    def build(self, input_shape: Any) -> None:
        like = self._like
        if input_shape[-1] != like.shape[1]:
            raise InputError(
                f"the input is {tuple(input_shape)}, but the mask {like.shape} takes "
                f"{like.shape[1]} columns; its rows are the units"
            )
        self.kernel = self.add_weight(
            shape=(like.blocks, *like.block),
            initializer=self._initial_kernel,
            regularizer=self.kernel_regularizer,
            name="kernel",
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(like.shape[:1], self.bias_initializer, name="bias")
        self.places = self.add_weight(
            shape=(like.blocks,),
            initializer=lambda shape, dtype: tf.constant(like._places()),
            dtype="int64",
            trainable=False,
            name="places",
        )

    def _initial_kernel(self, shape: tuple[int, ...], dtype: Any) -> Any:
        like, initializer = self._like, self.kernel_initializer
        values = initializer(shape, dtype=dtype)
        if not (like.blocks and isinstance(initializer, keras.initializers.VarianceScaling)):
            return values
        # Keras has taken the blocks for the taps of a convolution.
        sides = {"fan_in": [0], "fan_out": [1]}.get(initializer.mode, [0, 1])
        taken = sum(like.blocks * like.block[side] for side in sides)
        fans = sum(like.density * like.shape[1 - side] for side in sides)
        return values * math.sqrt(taken / fans)

    def call(self, inputs: Any) -> Any:
        return self.activation(_linear(self._like, self.places, inputs, self.kernel, self.bias))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return FORWARD.shape(self._like, input_shape)

    def get_config(self) -> dict[str, Any]:
        mask = self.mask
        indices = {"row_start": mask.row_start.tolist(), "columns": mask.columns.tolist()}
        return {
            **super().get_config(),
            "mask": {"shape": mask.shape, "block": mask.block, **indices},
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BlockSparseDense":
        return cls(**{**config, "mask": Mask.from_indices(**config["mask"])})


# For Matrix.linear on traced tensors.
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "none": lambda y: y,
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "silu": tf.nn.silu,
    "relu2": lambda y: tf.square(tf.nn.relu(y)),
}


def _in_type_of(like: Any, values: Any) -> Any:
    return tf.cast(tf.convert_to_tensor(values), like.dtype)

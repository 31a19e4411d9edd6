"""The stored form of a converted model, as a quantisation method of transformers."""

import functools
import re
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from accel._api.layers import MXLinear, MXModule
from accel._common.checks import check_saved_version
from accel._quant.mx import QuantizedMX, block_bytes
from .sites import converted, find_sites

METHOD = "accel"
SAVED_VERSION = 1

_PARTS = "blocks", "scales"
# transformers tells a quantiser nothing about missing keys, and fills them with empty memory of the
# placeholder's dtype. Loaded codes keep their own dtype, so this one marks those that never came.
_NOT_LOADED = torch.int8


class MXConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """config.json's `quantization_config`. `modules` gives each converted module's format."""

    def __init__(self, modules: dict[str, str]) -> None:
        self.quant_method, self.version, self.modules = METHOD, SAVED_VERSION, modules

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "MXConfig":
        check_saved_version("quantization_config", fields.get("version"), SAVED_VERSION)
        if not isinstance(modules := fields.get("modules"), dict):
            raise ValueError(f"quantization_config: expected a dict as modules, got {modules!r}")
        for format in modules.values():
            block_bytes(format)
        return cls(modules)


class MXQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # With this, transformers refuses an unquantised checkpoint.
    is_trainable = is_compileable = True

    def __init__(self, config: MXConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._shapes: dict[str, torch.Size] = {}  # Of each tensor of codes or scales to be loaded.

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("distributed_config: MXFP weights cannot be sharded; use device_map")
        formats = {_in_body(model, x): f for x, f in self.quantization_config.modules.items()}
        for name, site in list(find_sites(model)):
            if format := formats.get(_in_body(model, name)):
                module = site.replace(format)
                # A model's `_init_weights` takes a projection for the parameter that it replaced.
                vars(module)["_is_hf_initialized"] = site.is_projection
                for part in _PARTS:
                    setattr(module, part, getattr(module, part).to(_NOT_LOADED))
                    self._shapes[f"{name}.{part}"] = getattr(module, part).shape
        if formats and not self._shapes:
            raise ValueError(
                f"{type(model).__name__} has none of the checkpoint's quantised modules, such as "
                f"{min(formats)}; load it with the class that saved it"
            )
        # A head that was converted by hand has its own codes, and no longer the embedding's values.
        tied = model.all_tied_weights_keys
        for name in converted(model):
            tied.pop(f"{name}.weight", None)
        guards = [rf"(^|\.){re.escape(name)}(\.weight)?$" for name in formats]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *guards}

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """Codes are stored fused as the model uses them, so only their names may need changing."""
        gpt_oss = [WeightRenaming(f"_proj_{part}$", f"_proj.{part}") for part in _PARTS]
        return [x for x in conversions if isinstance(x, WeightRenaming)] + gpt_oss

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        """True leaves a shape to our own check, which `ignore_mismatched_sizes` cannot waive."""
        return name in self._shapes

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        for name, shape in self._shapes.items():
            found = model.get_buffer(name)
            if found.is_meta:
                raise ValueError(f"{name}: MXFP weights cannot be offloaded; drop offload_buffers")
            if found.dtype != torch.uint8:
                raise ValueError(f"{name}: the checkpoint lacks this tensor, or it is not uint8")
            if found.shape != shape:
                raise ValueError(
                    f"{name}: expected shape {list(shape)}, but the checkpoint's is "
                    f"{list(found.shape)}"
                )

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """`save_pretrained` calls this first, so the config lists the modules as they are now."""
        modules = converted(model)
        model.config.quantization_config = MXConfig({x: m.format for x, m in modules.items()})
        model._weight_conversions = []  # Restoring the original layout would split the codes.
        state: dict[str, Tensor] = model.state_dict()
        if modules:
            state[_guard_name(*min(modules.items()))] = torch.empty(0)
        return state, {}


def _in_body(model: Any, name: str) -> str:
    """A module's name without the prefix that a model with a head adds."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def _guard_name(name: str, module: MXModule) -> str:
    """The name of the parameter that `module` replaced.

    Without accel, transformers would only warn, and draw new weights. An empty tensor under this
    name makes it raise instead.
    """
    return f"{name}.weight" if isinstance(module, MXLinear) else name


@functools.cache
def register_method() -> None:
    register_quantization_config(METHOD)(MXConfig)
    register_quantizer(METHOD)(MXQuantizer)
    # transformers' initialisers, which run on every load, skip a weight with this mark.
    QuantizedMX._is_hf_initialized = True  # type: ignore[attr-defined]

    save_pretrained = PreTrainedModel.save_pretrained

    # transformers has no hook for saving a model that it did not itself load as quantised.
    @functools.wraps(save_pretrained)
    def save_with_quantizer(model: Any, *arguments: Any, **options: Any) -> Any:
        is_marked = isinstance(getattr(model.config, "quantization_config", None), MXConfig)
        if is_marked or converted(model):
            if not isinstance(getattr(model, "hf_quantizer", None), (MXQuantizer, NoneType)):
                raise ValueError("cannot save a model that mixes MXFP with another quantiser")
            model.hf_quantizer = MXQuantizer(MXConfig({}))
        return save_pretrained(model, *arguments, **options)

    PreTrainedModel.save_pretrained = save_with_quantizer

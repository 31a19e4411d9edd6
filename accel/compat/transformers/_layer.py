"""One attention layer of a `QuantizedKVCache`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin
from transformers.utils.import_utils import is_tracing

import accel
from accel._quant.cache import Cache, parts_of, rearranged
from accel.kernels.runtime.sizes import next_power_of_2
from ._length import DeviceLength, Length
from ._slots import dequantized, gathered, resized, round_up, with_rows, write
from ._stored import Stored

_GROWTH_STEP = 64
_RING_STEP = 16  # A ring is one page, and the fastest kernels need pages of whole steps.
# Tokens kept beyond a window, and beyond `recent`, so that a short `crop` loses nothing.
_RING_SPARE, _TAIL_SPARE = 64, 16


class Encoding(NamedTuple):
    format: str
    groups: int

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Cache:
        return accel.empty_kv(shape, self.format, groups=self.groups, device=device)


class Layer(CacheLayerMixin):  # type: ignore[misc]
    """Every token is quantised as it arrives, and the newest are also kept as they came.

    Shapes change only when the layer grows, so decode steps share one plan or one compiled graph.

    Args:
        window: how many tokens a query sees, if the layer may forget the others.
    """

    is_croppable = True
    supports_early_init = False

    is_initialized: bool
    keys: Cache
    values: Cache

    def __init__(
        self, encodings: tuple[Encoding, Encoding], capacity: int, recent: int, window: int | None
    ) -> None:
        CacheLayerMixin.__init__(self)
        self.is_sliding, self.is_compileable = window is not None, capacity > 0
        self.record_past = False  # transformers reads and clears this flag by name.
        # A window of recent tokens alone needs no codes, and its ring is left unquantised.
        is_plain = window is not None and window <= recent
        self._encodings = None if is_plain else encodings
        self._recent = 0 if is_plain else recent
        self._window, self._least_capacity, self._capacity = window, capacity, capacity
        self._length = Length()
        self._tails: list[Tensor] = []  # The newest keys and values in order, if `recent` is not 0.
        self._oldest = 0  # Tokens before this position are known to be forgotten.
        self._recorded_from = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Makes room for a first pass. A compiled step needs the same buffers after `reset`."""
        states, tokens = (key_states, value_states), key_states.shape[2]
        layout = [(len(x), x.shape[1], x.shape[3], x.dtype, x.device) for x in states]
        if self.is_compileable and self.is_initialized and layout == self._layout:
            self.reserve(tokens)
            return
        self._layout: list[tuple[Any, ...]] = layout
        self.device, self._capacity = key_states.device, self._least_capacity
        self._capacity = self._capacity_for(tokens)
        slots = self._slots_for(tokens)

        def plain(x: Tensor, slots: int) -> Tensor:
            return x.new_zeros(len(x), slots, x.shape[1], x.shape[3])

        if self._encodings is None:
            dtype = torch.promote_types(key_states.dtype, value_states.dtype)  # As `write` does.
            self.keys, self.values = (plain(x, slots).to(dtype) for x in states)
        else:
            self.keys, self.values = (
                encoding.empty((len(x), slots, x.shape[1], x.shape[3]), x.device)
                for x, encoding in zip(states, self._encodings, strict=True)
            )
        self._tails = [plain(x, self._recent + _TAIL_SPARE) for x in states if self._recent]
        self._length = DeviceLength(self.device) if self.is_compileable else Length()
        self.is_initialized = True
        self._settle()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise ValueError("QuantizedKVCache: no gradient passes through it; use torch.no_grad()")
        tokens, is_prompt = key_states.shape[2], self._length.is_zero
        if is_prompt:
            self.lazy_initialization(key_states, value_states)
        else:
            self.reserve(tokens)
        self._length.check_room(tokens, self._capacity)
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2)
        start, buffers = self._length.offset, (self.keys, self.values)
        slots, positions = self._sizes_for(tokens)
        if not is_prompt and slots > self.keys.shape[1]:  # The pass needs a wider ring of its own.
            buffers = resized(buffers, slots, start)
            write(buffers, k, v, start, positions)
        write((self.keys, self.values), k, v, start, positions)
        self._length.advance(tokens)

        tails: list[Tensor] = []
        for kept, new in zip(self._tails, (k, v), strict=False):
            size = kept.shape[1]
            tails.append(torch.cat([kept, new[:, -size:] if is_prompt else new], 1))
            kept.copy_(tails[-1][:, -size:])
        if is_prompt:  # The prompt's unquantised K and V are at hand, and are faster to read.
            return key_states, value_states
        end, known_end = start + tokens, self._length.known
        return tuple(
            self._hand_over(Stored(buffer, positions, end, known_end, tail, self._recent), new)
            for buffer, tail, new in zip(buffers, tails or (None, None), (k, v), strict=True)
        )

    def _hand_over(self, stored: Stored, new: Tensor) -> Stored | Tensor:
        return stored

    def reserve(self, tokens: int) -> None:
        """Makes room for a pass of `tokens` tokens, if the host knows how many there are now."""
        if not self.is_initialized or (self.is_compileable and is_tracing()):
            return
        if (start := self._length.known) is not None:
            self._capacity = self._capacity_for(start + tokens)
            slots, held = self._slots_for(start + tokens), self.keys.shape[1]
            if not slots <= held <= min(2 * slots, self._capacity):
                self._oldest = max(self._oldest, start - min(held, slots))
                self.keys, self.values = resized((self.keys, self.values), slots, start)
        self._length.announce(tokens)
        self._settle()

    def _capacity_for(self, tokens: int) -> int:
        if tokens <= self._capacity:
            return self._capacity
        # A small step keeps a 4-bit cache small. Copies still cost a constant for each token.
        wanted = tokens + tokens // 32
        if self.is_compileable:  # Each new capacity compiles the model again.
            wanted = max(wanted, 2 * self._capacity)
        return round_up(wanted, _GROWTH_STEP)

    def _slots_for(self, end: int) -> int:
        """The slots to keep once the layer has seen `end` tokens."""
        if self._window is None:
            return self._capacity
        recorded = end - self._recorded_from if self.record_past else 0
        # By doubling, a long recording copies the ring only a few times.
        spare = _RING_SPARE if recorded <= _RING_SPARE else next_power_of_2(int(recorded))
        return min(self._capacity, round_up(self._window - 1 + spare, _RING_STEP))

    def _sizes_for(self, tokens: int) -> tuple[int, int]:
        """The slots that a pass of `tokens` tokens reads, and the columns of its mask."""
        slots = self.keys.shape[1]
        if self._window is None or slots == self._capacity:
            return slots, slots
        if self._window - 1 + tokens > slots:  # A kernel is compiled for each page size.
            slots = next_power_of_2(int(self._window - 1 + tokens))
        # With a column to spare, the mask hook always gives a `Mask`, which says that it is local.
        return slots, round_up(self._capacity + 1, slots)

    def _settle(self) -> None:
        """Makes the state writable outside inference mode, and tells the compiler that it stays."""
        if torch.compiler.is_compiling():
            return
        if torch.is_inference_mode_enabled() and not self.is_compileable:
            return
        if any(x.is_inference() for x in self._state()):
            with torch.inference_mode(False):
                self.keys, self.values = self.keys.clone(), self.values.clone()
                self._tails = [x.clone() for x in self._tails]
                if isinstance(self._length, DeviceLength):
                    self._length.tensor = self._length.tensor.clone()
        if self.is_compileable:
            for x in self._state():
                torch._dynamo.mark_static_address(x)

    def _state(self) -> list[Tensor]:
        count = [self._length.tensor] if isinstance(self._length, DeviceLength) else []
        parts = *parts_of(self.keys)[:2], *parts_of(self.values)[:2]
        return [x for x in (*parts, *self._tails, *count) if x is not None]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self._length.is_zero:
            return query_length, 0
        self.reserve(query_length)
        return self._sizes_for(query_length)[1], 0

    def get_query_offset(self) -> int | Tensor:
        return self._length.offset

    def get_seq_length(self) -> int | Tensor:
        return self._length.offset if (count := self._length.known) is None else count

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **_: Any) -> None:
        """From now on a ring forgets only at `crop`, so that a draft can be taken back."""
        if not self.record_past:
            self.record_past, self._recorded_from = True, self._length.known or 0

    def check_crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove: expected 0 or less, got {tokens_to_remove}")
        if self._window is None or self._length.is_zero or not tokens_to_remove:
            return
        length = self._length.read()
        oldest = max(self._oldest, length - self.keys.shape[1])
        most = length - oldest - (self._window - 1)
        if oldest > 0 and most < -tokens_to_remove < length:
            raise ValueError(
                f"tokens_to_remove: a sliding layer can take back at most {most} tokens, got "
                f"{tokens_to_remove}. Call the cache's activate_past_recording() before adding them"
            )

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(tokens_to_remove)
        if tokens_to_remove and not self._length.is_zero:
            self._settle()
            length = self._length.read()
            end = max(length + int(tokens_to_remove), 0)
            for kept, buffer in zip(self._tails, (self.keys, self.values), strict=False):
                # The tail moves back, over tokens of which only the codes are left.
                size = kept.shape[1]
                positions = torch.arange(min(length - end, size), device=self.device) + (end - size)
                refill = dequantized(gathered(buffer, positions % buffer.shape[1]), kept.dtype)
                kept.copy_(torch.cat([refill, kept], 1)[:, :size])
            self._oldest = max(self._oldest, length - self.keys.shape[1]) if end else 0
            self._length.set(end)
        self._recorded_from = self._length.known or 0

    def reset(self) -> None:
        if self.is_initialized:
            self._settle()
        self._length.set(0)
        self._oldest = self._recorded_from = 0

    @property
    def batch(self) -> int:
        return 0 if self._length.is_zero else len(self.keys)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.batch:
            return
        self._settle()
        rows = torch.as_tensor(beam_idx, device=self.device)
        if self.is_compileable and len(rows) == self.batch:  # A graph holds these addresses.
            for buffer in (self.keys, self.values, *self._tails):
                rearranged(buffer, lambda x: x.copy_(x[rows]))
            return
        self.keys, self.values = with_rows(self.keys, rows), with_rows(self.values, rows)
        self._tails = [x[rows] for x in self._tails]
        self._layout = [(len(rows), *rest) for _, *rest in self._layout]
        self._settle()

"""What travels through a model in a tensor's place, for the attention hook alone to read."""

from typing import Any, ClassVar, NoReturn


class Opaque:
    """Any other use raises, with `MISUSE` as the explanation."""

    MISUSE: ClassVar[str]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {self.MISUSE}")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(self.MISUSE)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        # An operator would turn a TypeError into "unsupported operand".
        raise ValueError(cls.MISUSE)

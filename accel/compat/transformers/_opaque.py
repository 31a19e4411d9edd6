"""Objects that pass through a model in place of a tensor, for only the attention hook to read."""

from typing import Any, ClassVar, NoReturn


class Opaque:
    """Using the object as a tensor raises an error, with `MISUSE` as the explanation."""

    MISUSE: ClassVar[str]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {self.MISUSE}")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(self.MISUSE)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        # Not TypeError, whose message a binary operator would replace with "unsupported operand".
        raise ValueError(cls.MISUSE)

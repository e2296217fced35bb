"""What cannot reach the workers is refused by name. Ignoring it would change the picture."""

from typing import NoReturn


def refuse(what: str, remedy: str = "Remove the node that adds it") -> NoReturn:
    raise ValueError(
        f"Sequence-Parallel Loader cannot work with {what}. {remedy}, or load the model with "
        "Load Diffusion Model."
    )


class LeftInHost:
    """Stands for another pack's object among a call's options. Few are ever read by the model."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(f"the option {self._name!r}, which this model reads")

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # pickle and torch ask for these
            raise AttributeError(attribute)
        self._refuse()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __contains__ = __float__ = _refuse

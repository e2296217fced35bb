from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class AutoCacheConfig:
    name: ClassVar[str] = "Auto Cache"

    speedup: float = 2.0
    profile: str = ""  # its name

    def __post_init__(self) -> None:
        if not self.speedup >= 1:
            raise ValueError(f"speedup must be 1 or more, not {self.speedup}.")

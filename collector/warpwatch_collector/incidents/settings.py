"""The `[collector.incidents]` and `[collector.prices]` tables of the configuration."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class IncidentSettings:
    pass_seconds: float = 10  # a large fleet's passes come less often, to spare the CPU
    captures_per_hour: int = 12  # across the fleet; one and its peer's count as one. 0 turns them off
    capture_seconds: float = 3
    keep_days: int = 90  # once resolved
    keep_most: int = 5000

    def __post_init__(self) -> None:
        limits = {
            "pass_seconds": (0.1, 60),
            "captures_per_hour": (0, 10_000),
            "capture_seconds": (0.1, 60),
            "keep_days": (1, 36_500),
            "keep_most": (100, 1_000_000),
        }
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be from {least} to {most}.")


@dataclass(frozen=True)
class Prices:
    """What waste costs. The price of energy is added to that of the GPU's time."""

    currency: str = "USD"
    gpu_hour: float | None = None
    models: dict[str, float] = field(default_factory=dict)  # of a GPU-hour, by a part of the model's name
    kwh: float | None = None

    def __post_init__(self) -> None:
        if any(price < 0 for price in (self.gpu_hour or 0, self.kwh or 0, *self.models.values())):
            raise ValueError("a price cannot be negative.")

    def of_gpu_hour(self, model: str) -> float | None:
        """The longest match wins: "A10" prices an A100 too, unless "A100" is listed."""
        parts = [part for part in self.models if part.lower() in model.lower()]
        return self.models[max(parts, key=len)] if parts else self.gpu_hour

"""The names of the sensor faults, and the unit of each one's limit."""

from typing import Literal, NamedTuple, get_args

FaultName = Literal[
    "gain", "offset", "drift", "clipping", "dropout", "stuck", "dead", "quantization", "hum", "bandwidth", "speed"
]
FAULTS: tuple[FaultName, ...] = get_args(FaultName)

SWEEP_NAME = "auto"
"""The ``attack`` of the search over a fault's range."""
STEPS_PER_OCTAVE = 16
"""The number of severities on the search grid between any severity and twice that severity."""


class FaultTerms(NamedTuple):
    title: str
    phrase: str
    """Describes the range of the fault. ``{}`` is its limit, with the unit."""
    unit: str
    """``{}`` is the unit of the signal. A limit in ``%`` is given as a fraction."""
    is_inverse: bool = False
    """Whether a smaller amount is more severe."""

    def format_unit(self, signal_unit: str | None) -> str:
        return self.unit.format(signal_unit or "signal units")

    def convert_amount(self, amount: float) -> float:
        """Return ``amount`` as it is displayed."""
        return 100 * amount if self.unit == "%" else amount

    def format_amount(self, amount: float, signal_unit: str | None, digit_count: int = 6) -> str:
        number = float(f"{self.convert_amount(amount):.{digit_count}g}")
        return f"{number:g}{' ' * (self.unit != '%')}{self.format_unit(signal_unit)}"

    def describe_range(self, limit: float, signal_unit: str | None) -> str:
        return self.phrase.format(self.format_amount(limit, signal_unit))


FAULT_TERMS: dict[FaultName, FaultTerms] = {
    "gain": FaultTerms("gain error", "a gain error of up to ±{}", "%"),
    "offset": FaultTerms("offset", "an offset of up to ±{}", "{}"),
    "drift": FaultTerms("drift", "a drift of up to ±{}", "{}/s"),
    "clipping": FaultTerms("clipping level", "clipping at any level down to ±{}", "{}", is_inverse=True),
    "dropout": FaultTerms("dropout", "a dropout of up to {}", "s"),
    "stuck": FaultTerms("time stuck", "a channel stuck for up to {}", "s"),
    "dead": FaultTerms("signal lost", "a dying channel that loses up to {} of its signal", "%"),
    "quantization": FaultTerms("quantisation step", "quantisation in steps of up to {}", "{}"),
    "hum": FaultTerms("hum amplitude", "50 or 60 Hz hum of up to {} peak", "{}"),
    "bandwidth": FaultTerms("mount resonance", "a loose mount that cuts the bandwidth down to {}", "Hz", True),
    "speed": FaultTerms("speed error", "a speed or clock error of up to ±{}", "%"),
}

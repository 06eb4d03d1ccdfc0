"""What the attacker or a faulty sensor may do to a signal."""

from shaketable.threats.ball import Ball
from shaketable.threats.sensor_fault import SensorFault
from shaketable.threats.threat import L2, SNR, Linf, Threat

__all__ = ["L2", "SNR", "Ball", "Linf", "SensorFault", "Threat"]

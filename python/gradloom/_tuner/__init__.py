"""The tuner: it finds the fastest way to run each product, and keeps the winners. See docs/tuning.md."""

from .search import Choice as Choice, Knob as Knob, Trial as Trial
from .tuner import Tuner as Tuner, cpu_name as cpu_name

"""The instruction sets that tests loop over."""

from gradloom import _core

# Those left out differ from one of these only in their quantized products and, under fast math, in bfloat16.
FLOAT_ISAS = [isa for isa in _core.available_isas() if not isa.endswith(("_vnni", "_sdot"))]

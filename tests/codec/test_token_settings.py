import pytest
from pydantic import ValidationError

from posetok.codec.registry import TokenSettings


@pytest.mark.parametrize(
    ("method", "floor", "reason"), [("fit", 13.6, "quantiser"), ("compact", 18, "grid")]
)
def test_a_tolerance_that_cannot_be_met_is_refused(method, floor, reason):
    with pytest.raises(ValidationError, match=f"{reason}.*above {floor}"):
        TokenSettings(method=method, tolerance_mm=floor)
    assert TokenSettings(method=method, tolerance_mm=floor + 0.01).bound_mm == floor + 0.01


@pytest.mark.parametrize(
    ("given", "in_effect"),
    [
        (
            {"tolerance_mm": 30},
            {"method": "curvature", "tau_low": 0.005, "tau_high": 0.05, "max_cps": 8},
        ),
        ({"method": "fit", "tau_low": 1}, {"method": "fit", "tolerance_mm": 20, "max_cps": 8}),
        ({"method": "compact"}, {"method": "compact", "tolerance_mm": 24, "max_cps": 256}),
    ],
)
def test_only_what_the_method_reads_is_in_effect(given, in_effect):
    assert TokenSettings(**given).in_effect() == in_effect
    assert TokenSettings(**in_effect).in_effect() == in_effect

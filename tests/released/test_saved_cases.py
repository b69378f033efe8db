import pytest

# Each file is named after the faulty class on which it was saved.
FIXES = {
    "TransportNarrowsWeights": "Transport",
    "TransportDetachesWeights": "Transport",
    "TransportReshapes": "Transport",
    "TransportIgnoresStrides": "Transport",
    "CombineNarrowsWeights": "Combine",
    "ExpertsSwapHalves": "Experts",
    "ExpertsDoubleGradient": "Experts",
    "LayerReversesRanks": "Layer",
    "WgradOverwrites": "Wgrad",
    "RedundantForgetsPrefetch": "Redundant",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FIXES)
def test_a_saved_case_fails_for_its_fault_and_passes_for_the_fix(command, fault):
    assert "\nFAILED" in command(1, f"replay cases/{fault}.safetensors")
    assert "\nPASSED" in command(0, f"replay cases/{fault}.safetensors --subject subjects.py:{FIXES[fault]}")

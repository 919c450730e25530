"""The `motion` grammar: windows that continue each other, with heading and travel."""

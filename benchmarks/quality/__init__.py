"""How good the models and the diagnoses are."""

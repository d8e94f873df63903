"""What quantizing cost: scores, the stored record and the model card."""

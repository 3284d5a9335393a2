"""What the parts of all models share: checked values, constraints, priors and the rules of an M-step."""

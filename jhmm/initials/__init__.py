"""The distribution of a first state: given, a softmax of covariates, or the stationary one."""

"""What Gibbs sampling and variational Bayes need of each part that has a conjugate prior."""

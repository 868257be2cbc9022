"""What every kind of guide builds on: saving and loading, weights, scores, and checks of the contract."""

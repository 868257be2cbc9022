"""The voice guide: a residual energy that sums over tokens, and so is applied as each is drawn."""

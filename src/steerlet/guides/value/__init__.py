"""Value guides: what each token of a rollout earned from a reward."""

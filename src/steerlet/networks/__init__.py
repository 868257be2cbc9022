"""Other networks than the frozen LM: backbones to train, classifiers and embedders, and stored features."""

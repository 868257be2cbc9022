"""Residual energy models (Deng et al., ICLR 2020), and that paper's baseline, the residual LM."""

"""PPLM (Dathathri et al., ICLR 2020): heads and word lists, which steer by gradients or by weighted decoding."""

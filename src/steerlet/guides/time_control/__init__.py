"""Time Control (Wang et al., ICLR 2022): a sentence encoder, and a decoder that follows its plans."""

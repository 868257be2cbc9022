"""How far a guide moves the LM, and so how strong its weight 1 may be."""

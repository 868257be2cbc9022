"""The value guide: any reward, distilled into a low-rank change of the LM's output layer."""

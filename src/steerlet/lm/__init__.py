"""The frozen-LM engine: loading, cache, prefill, step and sampling."""

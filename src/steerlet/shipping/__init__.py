"""Linear guides as files that inference engines load: a merged model, a PEFT adapter, or a GGUF adapter."""

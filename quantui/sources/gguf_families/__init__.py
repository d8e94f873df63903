"""Each family as llama.cpp knows it. One description serves both to write a GGUF file and to read one."""

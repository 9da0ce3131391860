"""The ways to run a language model. Each implements the protocol in `memojax.lm`."""

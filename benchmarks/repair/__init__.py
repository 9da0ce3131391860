"""`clean` and `repair` on a model whose facts we know, beside other ways to make it forget them."""

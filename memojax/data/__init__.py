"""From files to records, from records to tokens, and from tokens to windows with their features."""

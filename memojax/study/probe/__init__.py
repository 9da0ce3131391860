"""The CNNs that classify attention maps, their training and their scores."""

"""The frame of the page and the summary, and the style of the figures. Nothing here knows a product."""

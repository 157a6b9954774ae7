"""Images and masks, and the score of a model on them."""
